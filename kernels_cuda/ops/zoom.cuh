// opkernels/_kernels/zoom.py explains zooms.
#include "common/teams.cuh"

#from opkernels._kernels.zoom import LARGEST, SMALLEST, ZOOM

inline float zoom_for(float root) { return root < SMALLEST ? ZOOM : root < LARGEST ? 1 : 1 / ZOOM; }
