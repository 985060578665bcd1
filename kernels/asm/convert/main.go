// Command convert writes the AVX2 loops of package kernels: moves, transposes, casts, CRC-32 and the
// quantised formats. With -rows or -avx512 it writes those of package vector.
package main

import (
	"flag"
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type vector = reg.VecVirtual

func main() {
	ConstraintExpr("!purego")
	rows := flag.Bool("rows", false, "write the loops of package vector")
	wide := flag.Bool("avx512", false, "write its AVX-512 loops")
	switch flag.Parse(); {
	case *wide:
		wideLoops()
	case *rows:
		rowLoops()
	default:
		matrixLoops()
	}
	Generate()
}

func matrixLoops() {
	copyShortRows()
	gatherHalves()
	scatterHalves()
	for _, size := range []int{1, 2, 4} {
		transpose(size)
	}
	for _, from := range floats {
		for _, to := range floats {
			if from.name != to.name {
				cast(from, to)
			}
		}
	}
	scaleE4M3()
	quantiseE4M3()
	largestF32()
	expandE2M1()
	foldCRC()
}

// begin opens a function whose first parameters describe two matrices.
func begin(name, parameters, results string, doc ...string) {
	TEXT(name, NOSPLIT, fmt.Sprintf("func(dst *byte, dstPitch int, src *byte, srcPitch, rows, cols int%s) %s", parameters, results))
	doc[0] = name + " " + doc[0]
	Doc(doc...)
	Pragma("noescape")
}

func end() {
	VZEROUPPER()
	RET()
}

func argument(name string) reg.Register { return Load(Param(name), GP64()) }

// prefetchRows is how far below the current row the source is fetched. The hardware does not
// foresee short rows that lie far apart.
const prefetchRows = 16

// walk describes the loop over a function's matrices, whose sizes must be positive.
type walk struct {
	cols               int // taken in one step; the matrices' columns are a multiple
	dstBytes, srcBytes int // that one step advances
	startRow           func()
}

func (w walk) each(step func(dst, src Mem)) {
	dstRow, dstPitch, srcRow, srcPitch := argument("dst"), argument("dstPitch"), argument("src"), argument("srcPitch")
	rows, ahead := argument("rows"), GP64()
	IMUL3Q(Imm(prefetchRows), srcPitch, ahead)

	Label("row")
	dst, src, cols := clone(dstRow), clone(srcRow), argument("cols")
	if w.startRow != nil {
		w.startRow()
	}
	Label("step")
	PREFETCHT1(Mem{Base: src, Index: ahead, Scale: 1})
	step(Mem{Base: dst}, Mem{Base: src})
	ADDQ(U32(w.dstBytes), dst)
	ADDQ(U32(w.srcBytes), src)
	SUBQ(U32(w.cols), cols)
	JG(LabelRef("step"))

	ADDQ(dstPitch, dstRow)
	ADDQ(srcPitch, srcRow)
	DECQ(rows)
	JNZ(LabelRef("row"))
}

func clone(r reg.Register) reg.Register {
	c := GP64()
	MOVQ(r, c)
	return c
}

var constants = map[uint32]Mem{}

// splat returns an operand with the value in all eight lanes.
func splat(value uint32) Mem { return splatBytes(value, 32) }

// splatBytes is splat for a register of any size. A file's registers are all of one size.
func splatBytes(value uint32, bytes int) Mem {
	if _, ok := constants[value]; !ok {
		constants[value] = GLOBL(fmt.Sprintf("splat%08x", value), RODATA|NOPTR)
		for i := range bytes / 8 {
			DATA(8*i, U64(uint64(value)<<32|uint64(value)))
		}
	}
	return constants[value]
}

// packHalves returns the lanes of a and then b, each below 2^16, as sixteen 16-bit values.
func packHalves(a, b vector) vector {
	halves := YMM()
	VPACKUSDW(b, a, halves)
	VPERMQ(Imm(0b11_01_10_00), halves, halves)
	return halves
}
