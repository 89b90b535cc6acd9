import pytest

from freqdg.errors import UserError
from freqdg.training.settings import load_config, parse_setting, recipe_names


@pytest.mark.parametrize("name", recipe_names())
def test_every_named_recipe_has_one_length_and_a_batch(name):
    config = load_config(name, {})
    assert name.startswith(config.method)
    assert bool(config.steps) != bool(config.epochs) and (config.batch_size or config.domain_batch_size)


def test_flags_override_a_file_which_overrides_its_parent(tmp_path):
    text = 'extends = "ffdi-office-home"\r\n# café\r\n'
    text += 'data = "here"\r\nseed = 4\r\nradius = 10\r\n[rates]\r\ndecoder = 0.3\r\n'
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        config = load_config(str(tmp_path / "mine.toml"), {"seed": 5})
        assert (config.seed, config.radius, config.domain_batch_size, config.data) == (
            5,
            10,
            32,
            str(tmp_path / "here"),
        )
        assert config.rates == {"auxiliary": 0.5, "disentangler": 0.01, "decoder": 0.3}


def test_a_baseline_shares_the_recipe_of_its_backbones_method():
    for method, backbone in (
        ("ffdi", "resnet18.tv_in1k"),
        ("famlp", "deit_tiny_patch16_224.fb_in1k"),
        ("ffdi", "digits_cnn"),
    ):
        ours, plain = (load_config(None, {"data": "x", "method": m, "backbone": backbone}) for m in (method, "erm"))
        assert plain.model_dump().items() <= (ours.model_dump() | {"method": "erm"}).items()


def test_without_a_method_the_backbone_decides():
    assert [load_config(None, given).method for given in ({}, {"backbone": "famlp_b"})] == ["ffdi", "famlp"]


def test_a_shortened_run_gets_one_drop_and_steps_replace_epochs():
    assert len(load_config("ffdi-pacs", {}).drops) == 5
    assert load_config("ffdi-pacs", {"steps": 200}).drops == [0.8]
    assert load_config("famlp-pacs", {"steps": 200}).epochs is None
    assert load_config("ffdi-pacs", {"epochs": 2}).drops == [0.8]
    assert load_config("ffdi-pacs", {"epochs": 2, "drops": [0.5]}).drops == [0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learnig_rate = 1", r"mine.toml: unknown key 'learnig_rate' \(is it 'learning_rate'\?\)"),
        ("steps = 0", "steps is 0: it should be greater than 0"),
        ('flip = "no"', "flip is 'no'"),
        ("[rates]\nhead = 0.1", "rates.head names no group.*classifier"),
        ("steps = ", "mine.toml: .*line 1|end of document"),
        ('extends = "mine.toml"', "extends itself"),
        ('weights = ""', "weights is empty"),
        ("extends = true", "extends is True"),
        ('extends = "pacs"', "no recipe 'pacs'.*ffdi-pacs"),
    ],
)
def test_faulty_recipes_are_explained(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "mine.toml"), {})


def test_settings_on_the_command_line():
    parsed = [parse_setting(text) for text in ("lre=false", "precision=float32", "rates.filter=0.1", "drops=[0.5]")]
    assert parsed == [{"lre": False}, {"precision": "float32"}, {"rates": {"filter": 0.1}}, {"drops": [0.5]}]
