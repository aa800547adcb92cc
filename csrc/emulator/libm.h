// The C library's functions that the kernels call. <math.h> would take a third of a compile's time.
#pragma once

extern "C" {
float exp2f(float) noexcept;
float fabsf(float) noexcept;
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
int ilogbf(float) noexcept;
float ldexpf(float, int) noexcept;
float logf(float) noexcept;
float rintf(float) noexcept;
float sqrtf(float) noexcept;
}
