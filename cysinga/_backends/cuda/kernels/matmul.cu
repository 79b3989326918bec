/* Matrix products in tiles. The operands of the batch's StridedIndex are c, a and b. */
#include "tiles.cuh"

constexpr int OPERANDS = 3;
#include "strided_index.cuh"

KERNEL(TILE_THREADS)
matmul(const Tiling tiling, const StridedIndex batch, const Matrix left, const Matrix right,
       int depth, const T *__restrict__ a, const T *__restrict__ b, T *c, const T *bias,
       const T *addend, bool relu, const T *mask) {
    __shared__ Tile tile;
    Piece piece = piece_of(tiling, depth);
    i64 at[3];
    locate(batch, piece.product, at);
    Share of_a = share_of(left.along_depth), of_b = share_of(right.along_depth);
    multiply(tile, piece, of_a, of_b, [&](Fetched<ROWS> &from_a, Fetched<COLUMNS> &from_b, u32 k) {
        fetch_matrix(from_a, of_a, left, a + at[1], piece.row, k, piece.end);
        fetch_matrix(from_b, of_b, right, b + at[2], piece.column, k, piece.end);
    });
    Target target = {c + blockIdx.y * tiling.part_stride,
                     bias ? bias + piece.column : bias,
                     {addend, relu, mask},
                     left.side - (int)piece.row,
                     right.side - (int)piece.column};
    store_tile(tile.at, target,
               [&](int row) { return at[0] + (i64)(piece.row + row) * right.side + piece.column; });
}
