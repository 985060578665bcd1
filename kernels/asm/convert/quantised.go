package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

func scaleE4M3() {
	begin("scaleE4M3", ", factor float32", "(largest uint32)",
		"writes value / 256 * factor as BF16, for rows of a multiple of 16 codes.",
		"It returns the largest |value| / 256, taking NaN for 480.")
	factor := avx2.broadcast("factor")
	convert(format{size: 1, load: loadE4M3}, format{size: 2, store: func(dst Mem, values sixteen) {
		for _, v := range values {
			VMULPS(factor, v, v)
		}
		storeBF16(dst, values)
	}})
}

// loadE4M3 reads each code as the F16 that is 256 times smaller, subnormals included.
func loadE4M3(src Mem) sixteen {
	low, high := YMM(), YMM()
	VPMOVSXBW(src, low)
	VPSLLW(Imm(7), low, low)
	VPAND(splat(0xbfff_bfff), low, low)
	VEXTRACTI128(Imm(1), low, high.AsX())
	VCVTPH2PS(low.AsX(), low)
	VCVTPH2PS(high.AsX(), high)
	return sixteen{low, high}
}

func quantiseE4M3() {
	begin("quantiseE4M3", ", scale float32", "", "writes the codes of value / scale, for rows of a multiple of 16 finite float32.")
	scale := avx2.broadcast("scale")
	walk{cols: 16, dstBytes: 16, srcBytes: 64}.each(func(dst, src Mem) {
		values := loadF32(src)
		for _, v := range values {
			VDIVPS(scale, v, v)
			toE4M3(v)
		}
		halves, codes := packHalves(values[0], values[1]), XMM()
		VEXTRACTI128(Imm(1), halves, codes)
		VPACKUSWB(codes, halves.AsX(), codes)
		VMOVDQU(codes, dst)
	})
	end()
}

// toE4M3 replaces each lane with its code, by the steps of the portable function of that name.
func toE4M3(v vector) {
	const smallestNormal, anchor = 121 << 23, 141 << 23
	code, subnormal, isNormal := magnitude(v), YMM(), YMM()
	VPCMPGTD(splat(smallestNormal), code, isNormal)
	VADDPS(splat(anchor), code, subnormal)
	VPSUBD(splat(anchor), subnormal, subnormal)
	VPSUBD(splat(120<<23), code, code)
	shiftToEven(code, 20)
	VBLENDVPS(isNormal, code, subnormal, code)
	VPMINUD(splat(0x7e), code, code)
	VPSRLD(Imm(24), v, v)
	VPAND(splat(0x80), v, v)
	VPOR(code, v, v)
}

func expandE2M1() {
	begin("expandE2M1", ", scales *byte, scalesPitch int, table *[256][2][16]byte", "(largest uint32)",
		"writes the BF16 values of cols groups a row, and returns the largest scale.",
		"table holds, by scale, the low and the high bytes of each code's value.")
	scalesRow, table, scales, largest := argument("scales"), argument("table"), GP64(), GP32()
	XORL(largest, largest)
	startRow := func() {
		MOVQ(scalesRow, scales)
		ADDQ(argument("scalesPitch"), scalesRow)
	}
	walk{cols: 1, dstBytes: 64, srcBytes: 16, startRow: startRow}.each(func(dst, src Mem) {
		scale := GP64()
		MOVBQZX(Mem{Base: scales}, scale)
		INCQ(scales)
		CMPL(scale.As32(), largest)
		CMOVLHI(scale.As32(), largest)
		SHLQ(Imm(5), scale)
		lookUp(dst, nibbles(src), Mem{Base: table, Index: scale, Scale: 1})
	})
	Store(largest, Return("largest"))
	end()
}

// nibbles spreads 16 bytes into 32, low nibble first.
func nibbles(src Mem) vector {
	v, shifted := YMM(), YMM()
	VPMOVZXBW(src, v)
	VPSLLW(Imm(4), v, shifted)
	VPOR(shifted, v, v)
	VPAND(splat(0x0f0f0f0f), v, v)
	return v
}

// lookUp stores the 16-bit value of each of 32 codes.
func lookUp(dst Mem, codes vector, table Mem) {
	var bytes [2]vector
	for i := range bytes {
		bytes[i] = YMM()
		VBROADCASTI128(table.Offset(16*i), bytes[i])
		VPSHUFB(codes, bytes[i], bytes[i])
	}
	even, odd := YMM(), YMM() // the even and the odd runs of eight values
	VPUNPCKLBW(bytes[1], bytes[0], even)
	VPUNPCKHBW(bytes[1], bytes[0], odd)
	for i, lanes := range []uint64{0x20, 0x31} {
		v := YMM()
		VPERM2I128(Imm(lanes), odd, even, v)
		VMOVDQU(v, dst.Offset(32*i))
	}
}
