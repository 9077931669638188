// D[M, N] = scales * A[M, K] . W[N, K]^T + bias on sm_90a. With GATED_TILE or GATED_BANDS, the activation of its
// first half times its second half.
#include "epilogue.cuh"
#include "scheduler.cuh"

using Scheduler = DenseScheduler;
#if QUANTIZES
#include "quantizing_epilogue.cuh"
using Epilogue = QuantizingEpilogue;
#elif GATED_BANDS
#include "gated_bands_epilogue.cuh"
using Epilogue = GatedBandsEpilogue;
#else
using Epilogue = LinearEpilogue;
#endif

#include "kernel.cuh"
