//go:build !amd64 || purego

package vector

var useAVX2, useAVX512 bool

func largestVector(_, _ []float32, _ int) int                                         { return 0 }
func divideVector(_, _ []float32, _ int, _ float32, _ bool) int                       { return 0 }
func distanceVector[T Float](_, _ []T) (done int, gap, norm float64)                  { return 0, 0, 0 }
func packE4M3Vector([]byte, []float32) int                                            { return 0 }
func packInt4Vector([]byte, []float32) int                                            { return 0 }
func packE2M1Vector([]byte, []float32, *ties) int                                     { return 0 }
func expandNibblesVector(_ []uint16, _ []byte, _, _ []float32, _ int, _ *Nibbles) int { return 0 }
func expandE4M3Vector([]uint16, []byte, []float32, int) int                           { return 0 }
func addProductVector(Matrix, []float32, Matrix, float32, bool) int                   { return 0 }
func largestOfTilesVector([]float32, Rows) bool                                       { return false }

func quantiseVector([]byte, Code, Rows, []float32, Division) (sums [2][16]float32, ok bool) {
	return sums, false
}
