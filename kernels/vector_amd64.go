//go:build !purego

package kernels

import (
	"math"

	"github.com/klauspost/cpuid/v2"
	"golang.org/x/sys/cpu"

	"github.com/moeckpt/moeckpt/tensor"
)

//go:generate go run -C asm ./convert -out ../avx2_amd64.s -stubs ../avx2_amd64.go -pkg kernels

// Each function here does the part of its caller's work that suits the vector unit,
// and reports how much that was: by default, a number of leading columns. NaN, infinity and
// overflow are left to the portable code, so that it alone defines them.

// Every processor with AVX2 and FMA also has F16C.
var useAVX2 = cpu.X86.HasAVX2 && cpu.X86.HasFMA

// wholeSteps rounds n down to a multiple of step, which is a power of two.
func wholeSteps(n, step int) int {
	if !useAVX2 {
		return 0
	}
	return n &^ (step - 1)
}

// shortRow is the length in bytes up to which a call of memmove for each row is slower.
const shortRow = 512

func moveVector(dst, src matrix) int {
	size := dst.dtype.Size()
	cols := wholeSteps(dst.cols*size, 32) / size
	if cols == 0 {
		return 0
	}
	to, from := &dst.data[0], &src.data[0]
	switch {
	case dst.dense() && src.dense() && cols*size <= shortRow:
		copyShortRows(to, dst.pitch, from, src.pitch, dst.rows, cols*size)
	case size == 2 && dst.step == 4 && src.dense():
		scatterHalves(to, dst.pitch, from, src.pitch, dst.rows, cols)
	case size == 2 && dst.dense() && src.step == 4:
		if len(src.data) < (src.rows-1)*src.pitch+cols*src.step { // No gap follows the last value.
			cols -= 16
		}
		if cols > 0 {
			gatherHalves(to, dst.pitch, from, src.pitch, dst.rows, cols)
		}
	default:
		return 0
	}
	return cols
}

func transposeVector(dst, src matrix) (rows, cols int) {
	size := dst.dtype.Size()
	rows, cols = wholeSteps(dst.rows, 8), wholeSteps(dst.cols, 32/size)
	if rows == 0 || cols == 0 {
		return 0, 0
	}
	switch to, from := &dst.data[0], &src.data[0]; size {
	case 1:
		transpose8(to, dst.pitch, from, src.step, rows, cols)
	case 2:
		transpose16(to, dst.pitch, from, src.step, rows, cols)
	case 4:
		transpose32(to, dst.pitch, from, src.step, rows, cols)
	default:
		return 0, 0
	}
	return rows, cols
}

func castVector(dst, src matrix) int {
	cols := wholeSteps(dst.cols, 16)
	if cols == 0 {
		return 0
	}
	// A table of functions would force the callers' scratch tiles onto the heap.
	var largest uint32
	switch to, from := &dst.data[0], &src.data[0]; [2]tensor.DType{src.dtype, dst.dtype} {
	case [...]tensor.DType{tensor.BF16, tensor.F16}:
		largest = castBF16ToF16(to, dst.pitch, from, src.pitch, dst.rows, cols)
	case [...]tensor.DType{tensor.BF16, tensor.F32}:
		largest = castBF16ToF32(to, dst.pitch, from, src.pitch, dst.rows, cols)
	case [...]tensor.DType{tensor.F16, tensor.BF16}:
		largest = castF16ToBF16(to, dst.pitch, from, src.pitch, dst.rows, cols)
	case [...]tensor.DType{tensor.F16, tensor.F32}:
		largest = castF16ToF32(to, dst.pitch, from, src.pitch, dst.rows, cols)
	case [...]tensor.DType{tensor.F32, tensor.BF16}:
		largest = castF32ToBF16(to, dst.pitch, from, src.pitch, dst.rows, cols)
	case [...]tensor.DType{tensor.F32, tensor.F16}:
		largest = castF32ToF16(to, dst.pitch, from, src.pitch, dst.rows, cols)
	default:
		return 0
	}
	if largest >= firstInfinite[dst.dtype] {
		return 0
	}
	return cols
}

// firstInfinite holds the bits of the least float32 that each dtype rounds to infinity.
var firstInfinite = [...]uint32{tensor.BF16: 0x7f7f8000, tensor.F16: 0x477ff000, tensor.F32: f32Infinity}

func scaleFP8Vector(dst, codes matrix, scale float32) int {
	const safeScale = 0x1p118 // Neither 448 nor 256 times this overflows.
	cols := wholeSteps(dst.cols, 16)
	if safe := -safeScale <= scale && scale <= safeScale; cols == 0 || !safe {
		return 0
	}
	largest := scaleE4M3(&dst.data[0], dst.pitch, &codes.data[0], codes.pitch, dst.rows, cols, scale*256)
	if math.Float32frombits(largest)*256 > maxE4M3 {
		return 0
	}
	return cols
}

func largestVector(values []float32) (done int, largest uint32) {
	if done = wholeSteps(len(values), 16); done > 0 {
		largest = largestF32(nil, 0, &as[byte](values)[0], 0, 1, done)
	}
	return done, largest
}

func quantiseVector(codes []byte, values []float32, scale float32) int {
	done := wholeSteps(len(values), 16)
	if done > 0 {
		quantiseE4M3(&codes[:done][0], 0, &as[byte](values)[0], 0, 1, done, scale)
	}
	return done
}

// mxfp4Bytes is mxfp4Values with the low and the high bytes apart, as a byte shuffle needs them.
var mxfp4Bytes = func() (table [256][2][16]byte) {
	for scale := range table {
		for code, h := range mxfp4Values[scale] {
			table[scale][0][code], table[scale][1][code] = byte(h), byte(h>>8)
		}
	}
	return table
}()

// expandMXFP4Vector does all of the work or none.
func expandMXFP4Vector(dst, codes, scales matrix) bool {
	return useAVX2 && scales.dense() && expandE2M1(&dst.data[0], dst.pitch, &codes.data[0], codes.pitch,
		dst.rows, scales.cols, &scales.data[0], scales.pitch, &mxfp4Bytes) <= maxSafeScale
}

// useWideCLMUL is left off with AVX-512, for which the standard library has a wider loop still.
var useWideCLMUL = useAVX2 && cpuid.CPU.Supports(cpuid.VPCLMULQDQ) && !cpu.X86.HasAVX512VPCLMULQDQ

// crcFactors are x^(1024+32) and x^(1024-32) modulo the CRC polynomial, bit-reflected.
var crcFactors = [2]uint64{0x1e88ef372, 0x14a7fe880}

func foldCRCVector(state *[crcBlock]byte, data []byte) {
	foldCRC(state, &data[0], len(data)/crcBlock, &crcFactors)
}
