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
}

var (
	avx2   = unit{"AVX2", 32, YMM, ternary(VPAND), ternary(VPOR)}
	avx512 = unit{"AVX512", 64, ZMM, VPANDD, VPORD}
)

func ternary(instruction func(a, b, to Op)) func(...Op) {
	return func(ops ...Op) { instruction(ops[0], ops[1], ops[2]) }
}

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
