// What the code in csrc/shared computes on.
#pragma once

#include "support/simd.h"
