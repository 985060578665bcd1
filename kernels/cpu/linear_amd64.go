//go:build !purego

package cpu

import (
	features "golang.org/x/sys/cpu"

	"github.com/moeckpt/moeckpt/tensor"
)

//go:generate go run -C ../asm ./gemm -out ../cpu/avx2_amd64.s -stubs ../cpu/avx2_amd64.go -pkg cpu

// Every processor with AVX2 and FMA also has F16C.
var useAVX2 = features.X86.HasAVX2 && features.X86.HasFMA

// addVector does add's work for the leading columns, and returns how many those were.
func (s *sums) addVector(x group, w panel, ahead *lookahead) int {
	cols := w.cols &^ 7
	if !useAVX2 || cols == 0 {
		return 0
	}
	rows := [groupRows]*float32{&x[0][0], &x[1][0], &x[2][0], &x[3][0]}
	triples := w.rows / 3
	if triples > 0 {
		dot(w.dtype, &s[0][0], &rows, &w.data[0], w.pitch, triples, cols, *ahead)
		ahead.offset += triples * cols / 8 * ahead.pace
	}
	for r := 3 * triples; r < w.rows; r++ { // A row left over is taken three times, with no pitch.
		thrice := [3][groupRows]float32{s[r]}
		dot(w.dtype, &thrice[0][0], &rows, &w.data[r*w.pitch], 0, 1, cols, lookahead{})
		s[r] = thrice[0]
	}
	return cols
}

func dot(dtype tensor.DType, sums *float32, x *[groupRows]*float32, w *byte, pitch, triples, cols int, ahead lookahead) {
	switch dtype {
	case tensor.BF16:
		dotBF16(sums, x, w, pitch, triples, cols, ahead.offset, ahead.pace)
	case tensor.F16:
		dotF16(sums, x, w, pitch, triples, cols, ahead.offset, ahead.pace)
	case tensor.F32:
		dotF32(sums, x, w, pitch, triples, cols, ahead.offset, ahead.pace)
	default:
		panic("cpu: weights of dtype " + dtype.String())
	}
}
