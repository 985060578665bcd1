//go:build !amd64 || purego

package kernels

var useAVX2, useWideCLMUL = false, false

func moveVector(_, _ matrix) int                    { return 0 }
func transposeVector(_, _ matrix) (rows, cols int)  { return 0, 0 }
func castVector(_, _ matrix) int                    { return 0 }
func scaleFP8Vector(_, _ matrix, _ float32) int     { return 0 }
func largestVector([]float32) (int, uint32)         { return 0, 0 }
func quantiseVector([]byte, []float32, float32) int { return 0 }
func expandMXFP4Vector(_, _, _ matrix) bool         { return false }
func foldCRCVector(*[crcBlock]byte, []byte)         {}
