package kernels

import "unsafe"

// move copies between matrices of one dtype, row by row.
func move(dst, src matrix) {
	done := moveVector(dst, src)
	if done == dst.cols {
		return
	}
	dst, src = dst.from(done), src.from(done)
	switch size := dst.dtype.Size(); {
	case dst.dense() && src.dense():
		for r := range dst.rows {
			copy(dst.row(r), src.row(r))
		}
	case size == 1:
		moveElements[uint8](dst, src)
	case size == 2:
		moveElements[uint16](dst, src)
	case size == 4:
		moveElements[uint32](dst, src)
	default:
		moveElements[uint64](dst, src)
	}
}

func moveElements[T uint8 | uint16 | uint32 | uint64](dst, src matrix) {
	for r := range dst.rows {
		to, from := unsafe.Pointer(&dst.data[r*dst.pitch]), unsafe.Pointer(&src.data[r*src.pitch])
		for c := range dst.cols {
			*(*T)(unsafe.Add(to, c*dst.step)) = *(*T)(unsafe.Add(from, c*src.step))
		}
	}
}
