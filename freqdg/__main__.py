from freqdg.cli import main

raise SystemExit(main())
