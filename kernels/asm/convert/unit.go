package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// A unit is AVX2 or AVX-512. One description of a loop serves both.
type unit struct {
	name     string
	bytes    int
	register func() vector
	and, or  func(...Op)
	// repeat16 fills a register with copies of 16 bytes.
	repeat16 func(...Op)
}

var (
	avx2   = unit{"AVX2", 32, YMM, ternary(VPAND), ternary(VPOR), func(ops ...Op) { VBROADCASTI128(ops[0], ops[1]) }}
	avx512 = unit{"AVX512", 64, ZMM, VPANDD, VPORD, VBROADCASTI32X4}
)

func ternary(instruction func(a, b, to Op)) func(...Op) {
	return func(ops ...Op) { instruction(ops[0], ops[1], ops[2]) }
}

func (u unit) wide() bool { return u.bytes == avx512.bytes }

func (u unit) splat(bits uint32) Mem   { return splatBytes(bits, u.bytes) }
func (u unit) float(value float32) Mem { return u.splat(math.Float32bits(value)) }

// apply returns a new register with the result of an instruction.
func (u unit) apply(instruction func(...Op), operands ...Op) vector {
	result := u.register()
	instruction(append(operands, result)...)
	return result
}

func (u unit) zero() vector { return u.apply(VMOVUPS, u.splat(0)) }

// broadcast reads a float32 argument. Load would use an SSE instruction, which stalls among vector ones.
func (u unit) broadcast(name string) vector {
	argument, err := Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return u.apply(VBROADCASTSS, argument.Addr)
}

// roundToBF16 rounds finite float32 to nearest even, and clears the low halves.
func (u unit) roundToBF16(v vector) {
	odd := u.apply(u.and, u.splat(1), u.apply(VPSRLD, Imm(16), v))
	VPADDD(u.splat(0x7fff), v, v)
	VPADDD(odd, v, v)
	u.and(u.splat(0xffff_0000), v, v)
}

// jumpIfAbove jumps if any 16-bit lane of a is greater than that of b, both unsigned.
func (u unit) jumpIfAbove(a, b vector, label string) {
	if u.wide() {
		const greater = 6
		above := K()
		VPCMPUW(Imm(greater), b, a, above)
		KORTESTD(above, above)
	} else {
		excess := u.apply(VPSUBUSW, b, a)
		VPTEST(excess, excess)
	}
	JNZ(LabelRef(label))
}

// storeCodes stores a code of 4 or 8 bits from each 16-bit lane.
func (u unit) storeCodes(to Mem, words vector, bits int) {
	if bits == 4 {
		VPMADDWD(u.splat(0x0010_0001), words, words) // low + 16 * high
	}
	switch high := XMM(); {
	case u.wide() && bits == 8:
		VPMOVWB(words, to)
	case u.wide():
		VPMOVDB(words, to)
	case bits == 8:
		VEXTRACTI128(Imm(1), words, high)
		VPACKUSWB(high, words.AsX(), high)
		VMOVDQU(high, to)
	default:
		VEXTRACTI128(Imm(1), words, high)
		VPACKUSDW(high, words.AsX(), high)
		VPACKUSWB(high, high, high)
		VMOVQ(high, to)
	}
}
