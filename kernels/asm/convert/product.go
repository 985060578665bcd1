package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// addProduct keeps the sums of four rows in registers, two for each, until the rank is done.
func addProduct(u unit) {
	function("addProduct"+u.name, "(dst, left, right *float32, cols, rank, dstPitch, leftPitch, rightPitch int, scale float32, toBF16 bool)")
	bytesOf := func(name string) reg.Register {
		r := argument(name)
		SHLQ(Imm(2), r)
		return r
	}
	dst, right, dstPitch, leftPitch, rightPitch := pointer("dst"), pointer("right"), bytesOf("dstPitch"), bytesOf("leftPitch"), bytesOf("rightPitch")
	toBF16 := Load(Param("toBF16"), GP8())
	repeat("cols", u.bytes/2, func() {
		var sums [8]vector
		for i := range sums {
			sums[i] = u.zero()
		}
		upper, lower, from := argument("left"), GP64(), Mem{Base: clone(right.Base)}
		LEAQ(Mem{Base: upper, Index: leftPitch, Scale: 2}, lower)
		repeat("rank", 1, func() {
			first, second := u.apply(VMOVUPS, from), u.apply(VMOVUPS, from.Offset(u.bytes))
			for row, at := range []Mem{{Base: upper}, {Base: upper, Index: leftPitch, Scale: 1}, {Base: lower}, {Base: lower, Index: leftPitch, Scale: 1}} {
				factor := u.apply(VBROADCASTSS, at)
				VFMADD231PS(first, factor, sums[2*row])
				VFMADD231PS(second, factor, sums[2*row+1])
			}
			ADDQ(Imm(4), upper)
			ADDQ(Imm(4), lower)
			ADDQ(rightPitch, from.Base)
		})
		scale := u.broadcast("scale")
		for _, sum := range sums {
			VMULPS(scale, sum, sum)
		}
		TESTB(toBF16, toBF16)
		JZ(LabelRef("add"))
		for _, sum := range sums {
			u.roundToBF16(sum)
		}
		Label("add")
		eachSum := func(do func(sum vector, at Mem)) {
			to := Mem{Base: clone(dst.Base)}
			for row := range 4 {
				do(sums[2*row], to)
				do(sums[2*row+1], to.Offset(u.bytes))
				ADDQ(dstPitch, to.Base)
			}
		}
		// All loads come first, so that the rows may be one and the same.
		eachSum(func(sum vector, at Mem) { VADDPS(at, sum, sum) })
		eachSum(func(sum vector, at Mem) { VMOVUPS(sum, at) })
		advance(dst, 2*u.bytes)
		advance(right, 2*u.bytes)
	})
	end()
}
