"""D = scales * A . W^T + bias, in Triton. Importing this imports Triton, so only a build does."""

# mypy: disable-error-code="misc, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def gemm_dispatch_triton_gemm(
    a: tl.tensor,
    w: tl.tensor,
    d: tl.tensor,
    scale_a: tl.tensor,
    scale_w: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    adding_up: tl.tensor,
    has_bias: tl.tensor,
    m: tl.tensor,
    n_units: tl.tensor,
    k_units: tl.tensor,
    stride_a_units: tl.tensor,
    stride_w_units: tl.tensor,
    stride_d_units: tl.tensor,
    scale_a_step: tl.tensor,
    scale_w_step: tl.tensor,
    scale_a_k_step: tl.tensor,
    scale_w_k_step: tl.tensor,
    group_m: tl.tensor,
    splits: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STEP_K: tl.constexpr,
    UNIT: tl.constexpr,
    SWAPPED: tl.constexpr,
    PROMOTES: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    SPLIT: tl.constexpr,
    EVICT_FIRST: tl.constexpr,
) -> None:
    """Compute the GEMM. Sizes come in units of 16 bytes, which lets the compiler use wide loads and stores.

    With SPLIT it is launched twice: once to leave each split's accumulators in `partials`, and once, `adding_up`, to
    reduce them in order.
    """
    n, k = n_units * 8, k_units * UNIT
    stride_d = stride_d_units.to(tl.int64) * 8
    if SPLIT and adding_up:
        across = tl.cdiv(n, 512)
        row = (tl.program_id(0) // across + tl.arange(0, 1)).to(tl.int64)
        columns = tl.program_id(0) % across * 512 + tl.arange(0, 512)
        total = tl.zeros((1, 512), tl.float32)
        for part in tl.range(splits, num_stages=1):
            total += tl.load(partials + (part * m + row[:, None]) * n + columns[None, :], columns[None, :] < n)
        _epilogue(total, d, scale_a, scale_w, bias, has_bias, row, columns, m, n, stride_d, scale_a_step, scale_w_step,
                  UNIT == 16 and not BLOCK_SCALED)  # fmt: skip
    else:
        tiles_m, tiles_n, k_tiles = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N), tl.cdiv(k, TILE_K)
        for slot in range(tl.program_id(0), tiles_m * tiles_n * splits, tl.num_programs(0)):
            tile, split = slot // splits, slot % splits
            first_m = tile // (group_m * tiles_n) * group_m
            height, in_group = tl.minimum(group_m, tiles_m - first_m), tile % (group_m * tiles_n)
            tokens = (first_m + in_group % height) * TILE_M + tl.arange(0, TILE_M)
            features = in_group // height * TILE_N + tl.arange(0, TILE_N)
            # Rows past the edge are clamped, which costs less than a mask. Their results are not stored.
            rows_a, rows_w = tl.minimum(tokens, m - 1).to(tl.int64), tl.minimum(features, n - 1).to(tl.int64)
            along = tl.arange(0, STEP_K)[None, :]
            at_a = a + (rows_a * stride_a_units * UNIT)[:, None] + along
            at_w = w + (rows_w * stride_w_units * UNIT)[:, None] + along
            accum = tl.zeros((TILE_N, TILE_M) if SWAPPED else (TILE_M, TILE_N), tl.float32)
            for k_tile in range(k_tiles * split // splits, k_tiles * (split + 1) // splits):
                for step in tl.static_range(TILE_K // STEP_K):
                    start = k_tile * TILE_K + step * STEP_K
                    inside = along < k - start
                    piece_a = tl.load(at_a + start, inside & (tokens < m)[:, None], 0.0)
                    piece_w = tl.load(at_w + start, inside, 0.0, eviction_policy="evict_first" if EVICT_FIRST else "")
                    left, right = (piece_w, tl.trans(piece_a)) if SWAPPED else (piece_a, tl.trans(piece_w))
                    if BLOCK_SCALED:
                        block = (tl.minimum(start, k - 1) // 128).to(tl.int64)
                        of_a = tl.load(scale_a + rows_a * scale_a_step + block * scale_a_k_step)
                        of_w = tl.load(scale_w + rows_w // 128 * scale_w_step + block * scale_w_k_step)
                        factors = of_w[:, None] * of_a[None, :] if SWAPPED else of_a[:, None] * of_w[None, :]
                        accum += tl.dot(left, right) * factors
                    elif PROMOTES:
                        # Ada ignores the limit, but any value other than 0 stops Triton from folding the addition
                        # into the GEMM, where the tensor cores' short accumulator would do it.
                        accum += tl.dot(left, right, max_num_imprecise_acc=STEP_K)
                    else:
                        accum = tl.dot(left, right, accum)
            result = tl.trans(accum) if SWAPPED else accum
            if SPLIT:
                at = partials + (split.to(tl.int64) * m + rows_a[:, None]) * n + features[None, :]
                tl.store(at, result, (tokens < m)[:, None] & (features < n)[None, :])
            else:
                _epilogue(result, d, scale_a, scale_w, bias, has_bias, tokens.to(tl.int64), features, m, n, stride_d,
                          scale_a_step, scale_w_step, UNIT == 16 and not BLOCK_SCALED)  # fmt: skip


@triton.jit
def _epilogue(
    accum: tl.tensor,
    d: tl.tensor,
    scale_a: tl.tensor,
    scale_w: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    stride_d: tl.tensor,
    scale_a_step: tl.tensor,
    scale_w_step: tl.tensor,
    SCALED: tl.constexpr,
) -> None:
    if SCALED:
        accum *= tl.load(scale_a + rows * scale_a_step, rows < m)[:, None]
        accum *= tl.load(scale_w + columns * scale_w_step, columns < n)[None, :]
    accum += tl.load(bias + columns, columns < tl.where(has_bias != 0, n, 0), 0.0).to(tl.float32)[None, :]
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(d + rows[:, None] * stride_d + columns[None, :], accum.to(d.dtype.element_ty), inside)
