// Stands in for the header of this name.
#pragma once

#include "emulator/half.h"
