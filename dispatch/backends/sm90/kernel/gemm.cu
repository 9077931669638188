// D[M, N] = scales * A[M, K] . W[N, K]^T + bias on sm_90a.
#include "epilogue.cuh"
#include "scheduler.cuh"

using Scheduler = DenseScheduler;
using Epilogue = LinearEpilogue;

#include "kernel.cuh"
