/* A matrix as it lies in memory, in bfloat16 or float32. One of its two strides is 1. */
typedef struct { void *data; int64_t row_stride, column_stride, is_wide; } matrix;

INLINE matrix transposed(matrix x) {
    return (matrix){x.data, x.column_stride, x.row_stride, x.is_wide};
}

/* [rows, columns] out = [rows, depth] a @ [depth, columns] b. With `adds`, a float32 out += that. */
void product(int64_t threads, int64_t rows, int64_t columns, int64_t depth, matrix a, matrix b,
             matrix out, int64_t adds);

/* The same as Python calls it, with a contiguous `out`. `wide` has a bit for each float32 matrix. */
void matmul(int64_t threads, int64_t rows, int64_t depth, int64_t columns, void *a, int64_t a_row,
            int64_t a_column, void *b, int64_t b_row, int64_t b_column, void *out, int64_t wide,
            int64_t adds);
