// opkernels/_kernels/prescale.py explains prescaling.
#include "common/teams.cuh"

#from opkernels._kernels.prescale import LARGEST, SMALLEST, PRESCALE

inline float prescale_for(float root) { return root < SMALLEST ? PRESCALE : root < LARGEST ? 1 : 1 / PRESCALE; }
