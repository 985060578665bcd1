// Command gemm writes the AVX2 inner loops of package cpu's matrix product.
package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Twelve accumulators, three rows of weights and one of inputs fill the sixteen registers.
const inputRows, weightRows = 4, 3

func main() {
	ConstraintExpr("!purego")
	// Each half of a register picks four of eight BF16 values and puts them above 16 zero bits.
	spread := GLOBL("spreadBF16", RODATA|NOPTR)
	for i := range 8 {
		DATA(4*i, U32(0x01008080+0x02020000*i))
	}
	dot("BF16", 2, func(src Mem, dst reg.VecVirtual) {
		VBROADCASTI128(src, dst)
		VPSHUFB(spread, dst, dst)
	})
	dot("F16", 2, func(src Mem, dst reg.VecVirtual) { VCVTPH2PS(src, dst) })
	dot("F32", 4, func(src Mem, dst reg.VecVirtual) { VMOVUPS(src, dst) })
	Generate()
}

// dot emits the loop for weights of one dtype, of which load reads eight as float32.
func dot(dtype string, size uint8, load func(src Mem, dst reg.VecVirtual)) {
	TEXT("dot"+dtype, NOSPLIT, "func(sums *float32, x *[4]*float32, w *byte, pitch, triples, cols, ahead, pace int)")
	Doc("dot"+dtype+" adds to sums[r][i] the product of row r of w with x[i], for 3*triples rows and a positive",
		"multiple of 8 columns. Meanwhile it prefetches from w+ahead on, pace bytes for every 8 columns.")
	Pragma("noescape")
	argument := func(name string) reg.Register { return Load(Param(name), GP64()) }
	x := pointers(argument("x"))
	sums, triples, cols, ahead, pace := argument("sums"), argument("triples"), argument("cols"), argument("ahead"), argument("pace")
	w, pitch := [weightRows]reg.Register{argument("w"), GP64(), GP64()}, argument("pitch")
	ADDQ(w[0], ahead)

	Label("triple")
	LEAQ(Mem{Base: w[0], Index: pitch, Scale: 1}, w[1])
	LEAQ(Mem{Base: w[0], Index: pitch, Scale: 2}, w[2])
	acc, col := zeroed(), GP64()
	XORQ(col, col)

	Label("columns")
	var weights [weightRows]reg.VecVirtual
	for r := range weights {
		weights[r] = YMM()
		load(Mem{Base: w[r], Index: col, Scale: size}, weights[r])
	}
	for i := range x {
		input := YMM()
		VMOVUPS(Mem{Base: x[i], Index: col, Scale: 4}, input)
		for r := range weights {
			VFMADD231PS(input, weights[r], acc[r][i])
		}
	}
	PREFETCHT1(Mem{Base: ahead})
	ADDQ(pace, ahead)
	ADDQ(Imm(8), col)
	CMPQ(col, cols)
	JB(LabelRef("columns"))

	for r := range acc {
		addLanes(acc[r], Mem{Base: sums, Disp: 4 * inputRows * r})
	}
	ADDQ(Imm(4*inputRows*weightRows), sums)
	LEAQ(Mem{Base: w[2], Index: pitch, Scale: 1}, w[0])
	DECQ(triples)
	JNZ(LabelRef("triple"))
	VZEROUPPER()
	RET()
}

func pointers(array reg.Register) (rows [inputRows]reg.Register) {
	for i := range rows {
		rows[i] = GP64()
		MOVQ(Mem{Base: array, Disp: 8 * i}, rows[i])
	}
	return rows
}

func zeroed() (acc [weightRows][inputRows]reg.VecVirtual) {
	for r := range acc {
		for i := range acc[r] {
			acc[r][i] = YMM()
			VXORPS(acc[r][i], acc[r][i], acc[r][i])
		}
	}
	return acc
}

// addLanes adds the sum of each register's lanes to one of four floats at dst.
func addLanes(v [inputRows]reg.VecVirtual, dst Mem) {
	VHADDPS(v[1], v[0], v[0])
	VHADDPS(v[3], v[2], v[2])
	VHADDPS(v[2], v[0], v[0])
	total := XMM()
	VEXTRACTF128(Imm(1), v[0], total)
	VADDPS(v[0].AsX(), total, total)
	VADDPS(dst, total, total)
	VMOVUPS(total, dst)
}
