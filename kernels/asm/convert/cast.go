package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The casts handle only finite values that stay finite. Each returns the largest magnitude that it
// read, as float32 bits, by which its caller knows when the portable code must do the work again.

// sixteen float32 values make one step.
type sixteen [2]vector

// format says how sixteen values are read as float32 and written from it.
type format struct {
	name  string
	size  int
	load  func(src Mem) sixteen
	store func(dst Mem, values sixteen)
}

var floats = []format{{"BF16", 2, loadBF16, storeBF16}, {"F16", 2, loadF16, storeF16}, {"F32", 4, loadF32, storeF32}}

func cast(from, to format) {
	begin("cast"+from.name+"To"+to.name, "", "(largest uint32)", "converts rows of a multiple of 16 values.")
	convert(from, to)
}

// convert emits the body of a function that loads, stores, and returns the largest magnitude.
func convert(from, to format) {
	largest := YMM()
	VPXOR(largest, largest, largest)
	walk{cols: 16, dstBytes: 16 * to.size, srcBytes: 16 * from.size}.each(func(dst, src Mem) {
		values := from.load(src)
		for _, v := range values {
			VPMAXUD(magnitude(v), largest, largest)
		}
		to.store(dst, values)
	})
	other, result := XMM(), GP32()
	VEXTRACTI128(Imm(1), largest, other)
	VPMAXUD(other, largest.AsX(), largest.AsX())
	for _, swap := range []uint64{0b01_00_11_10, 0b10_11_00_01} {
		VPSHUFD(Imm(swap), largest.AsX(), other)
		VPMAXUD(other, largest.AsX(), largest.AsX())
	}
	VMOVD(largest.AsX(), result)
	Store(result, Return("largest"))
	end()
}

func largestF32() {
	begin("largestF32", "", "(largest uint32)", "only reads rows of a multiple of 16 values.")
	convert(format{size: 4, load: loadF32}, format{store: func(Mem, sixteen) {}})
}

func magnitude(v vector) vector {
	m := YMM()
	VPAND(splat(0x7fffffff), v, m)
	return m
}

// shiftToEven drops n bits of each lane in place, rounding to nearest even.
func shiftToEven(v vector, n uint64) {
	odd := YMM()
	VPSRLD(Imm(n), v, odd)
	VPAND(splat(1), odd, odd)
	VPADDD(splat(1<<(n-1)-1), v, v)
	VPADDD(odd, v, v)
	VPSRLD(Imm(n), v, v)
}

func loadBF16(src Mem) (values sixteen) {
	for i := range values {
		values[i] = YMM()
		VPMOVZXWD(src.Offset(16*i), values[i])
		VPSLLD(Imm(16), values[i], values[i])
	}
	return values
}

func storeBF16(dst Mem, values sixteen) {
	for _, v := range values {
		shiftToEven(v, 16)
	}
	VMOVDQU(packHalves(values[0], values[1]), dst)
}

func loadF16(src Mem) (values sixteen) {
	for i := range values {
		values[i] = YMM()
		VCVTPH2PS(src.Offset(16*i), values[i])
	}
	return values
}

func storeF16(dst Mem, values sixteen) {
	const nearestEven = 0
	for i, v := range values {
		VCVTPS2PH(Imm(nearestEven), v, dst.Offset(16*i))
	}
}

func loadF32(src Mem) (values sixteen) {
	for i := range values {
		values[i] = YMM()
		VMOVUPS(src.Offset(32*i), values[i])
	}
	return values
}

func storeF32(dst Mem, values sixteen) {
	for i, v := range values {
		VMOVUPS(v, dst.Offset(32*i))
	}
}
