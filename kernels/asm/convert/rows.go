package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// rowLoops writes the loops of package vector, whose portable functions say what each computes.
// Every count is positive, and counts of values are multiples of 16.
func rowLoops() {
	largestOfGroups()
	sumSquares(floats[0])
	sumSquares(floats[2])
	divideGroups("")
	divideGroups("BF16")
	packE4M3()
	packInt4()
	packE2M1()
	expandNibbles()
	expandE4M3()
	addProduct(avx2)
	largestOfTiles()
	quantiseLoops(avx2)
}

// wideLoops writes those that gain from AVX-512. Their counts are multiples of 32.
func wideLoops() {
	lookUpNibbles()
	addProduct(avx512)
	quantiseLoops(avx512)
}

func function(name, signature string) {
	TEXT(name, NOSPLIT, "func"+signature)
	Pragma("noescape")
}

func pointer(name string) Mem { return Mem{Base: argument(name)} }

func advance(m Mem, bytes int) { ADDQ(U32(bytes), m.Base) }

// repeat runs body until it has taken the named argument's count, so many at a time.
func repeat(count string, taken int, body func()) {
	left := argument(count)
	Label("next_" + count)
	body()
	SUBQ(U32(taken), left)
	JG(LabelRef("next_" + count))
}

// next broadcasts the float32 at m, and steps over it.
func next(m Mem) vector {
	v := YMM()
	VBROADCASTSS(m, v)
	advance(m, 4)
	return v
}

func zero() vector {
	v := YMM()
	VPXOR(v, v, v)
	return v
}

func splatFloat(v float32) Mem { return splat(math.Float32bits(v)) }

func largestOfGroups() {
	function("largestOfGroups", "(largest, values *float32, groups, group int)")
	largest, values := pointer("largest"), pointer("values")
	repeat("groups", 1, func() {
		most, other := YMM(), XMM()
		VBROADCASTSS(largest, most)
		repeat("group", 16, func() {
			for _, v := range loadF32(values) {
				VPMAXUD(magnitude(v), most, most)
			}
			advance(values, 64)
		})
		VEXTRACTI128(Imm(1), most, other)
		VPMAXUD(other, most.AsX(), most.AsX())
		for _, swap := range []uint64{0b01_00_11_10, 0b10_11_00_01} {
			VPSHUFD(Imm(swap), most.AsX(), other)
			VPMAXUD(other, most.AsX(), most.AsX())
		}
		VMOVSS(most.AsX(), largest)
		advance(largest, 4)
	})
	end()
}

func sumSquares(f format) {
	function("sumSquares"+f.name, "(sums *[2][8]float32, want, got *byte, n int)")
	want, got := pointer("want"), pointer("got")
	gaps, norms := sixteen{zero(), zero()}, sixteen{zero(), zero()}
	repeat("n", 16, func() {
		others := f.load(got)
		for i, v := range f.load(want) {
			VFMADD231PS(v, v, norms[i])
			VSUBPS(others[i], v, v)
			VFMADD231PS(v, v, gaps[i])
		}
		advance(want, 16*f.size)
		advance(got, 16*f.size)
	})
	VADDPS(gaps[1], gaps[0], gaps[0])
	VADDPS(norms[1], norms[0], norms[0])
	storeF32(pointer("sums"), sixteen{gaps[0], norms[0]})
	end()
}

func divideGroups(suffix string) {
	function("divideGroups"+suffix, "(values, divisors *float32, groups, group int, addend float32)")
	values, divisors, addend := pointer("values"), pointer("divisors"), avx2.broadcast("addend")
	repeat("groups", 1, func() {
		divisor := next(divisors)
		repeat("group", 16, func() {
			quotients := loadF32(values)
			for _, v := range quotients {
				VDIVPS(divisor, v, v)
				if VADDPS(addend, v, v); suffix != "" {
					avx2.roundToBF16(v)
				}
			}
			storeF32(values, quotients)
			advance(values, 64)
		})
	})
	end()
}

// pack emits a loop in which code turns each lane into a code of 4 or 8 bits.
func pack(bits int, code func(vector)) {
	codes, values := pointer("codes"), pointer("values")
	repeat("n", 16, func() {
		lanes, bytes := loadF32(values), XMM()
		code(lanes[0])
		code(lanes[1])
		halves := packHalves(lanes[0], lanes[1])
		VEXTRACTI128(Imm(1), halves, bytes)
		if VPACKUSWB(bytes, halves.AsX(), bytes); bits == 8 {
			VMOVDQU(bytes, codes)
		} else {
			VPMADDUBSW(splat(0x1001_1001), bytes, bytes) // low + 16 * high
			VPACKUSWB(bytes, bytes, bytes)
			VMOVQ(bytes, codes)
		}
		advance(codes, 2*bits)
		advance(values, 64)
	})
	end()
}

func packE4M3() {
	function("packE4M3", "(codes *byte, values *float32, n int)")
	pack(8, toE4M3)
}

func packInt4() {
	function("packInt4", "(codes *byte, values *float32, n int)")
	pack(4, func(v vector) {
		VMAXPS(splatFloat(-8), v, v)
		VMINPS(splatFloat(7), v, v)
		VCVTPS2DQ(v, v)
		VPADDD(splat(8), v, v)
	})
}

func packE2M1() {
	function("packE2M1", "(codes *byte, values *float32, n int, ties *float32)")
	var ties [7]vector
	from := pointer("ties")
	for i := range ties {
		ties[i] = next(from)
	}
	pack(4, func(v vector) {
		const less = 1
		size, above := magnitude(v), YMM()
		VCMPPS(Imm(less), splat(0), v, v)
		VPAND(splat(8), v, v)
		for _, tie := range ties {
			VPCMPGTD(tie, size, above)
			VPSUBD(above, v, v)
		}
	})
}

func expandNibbles() {
	function("expandNibbles", "(dst *uint16, codes *byte, zeros, scales *float32, groups, group int, table *float32)")
	counts := GLOBL("nibbleShifts", RODATA|NOPTR)
	for i := range 8 {
		DATA(4*i, U32(4*i))
	}
	dst, codes, zeros, scales, table := pointer("dst"), pointer("codes"), pointer("zeros"), pointer("scales"), loadF32(pointer("table"))
	repeat("groups", 1, func() {
		offset, scale := next(zeros), next(scales)
		repeat("group", 16, func() {
			var values sixteen
			for i := range values {
				code, low, high := next(codes), YMM(), YMM()
				VPSRLVD(counts, code, code)
				VPERMPS(table[0], code, low)
				VPERMPS(table[1], code, high)
				VPSLLD(Imm(28), code, code)
				VBLENDVPS(code, high, low, low)
				VSUBPS(offset, low, low)
				VMULPS(scale, low, low)
				values[i] = low
			}
			storeBF16(dst, values)
			advance(dst, 32)
		})
	})
	end()
}

// lookUpNibbles is expandNibbles for AVX-512, where a register holds all sixteen values of a group.
func lookUpNibbles() {
	function("lookUpNibbles", "(dst *uint16, codes *byte, zeros, scales *float32, groups, group int, table *float32)")
	u := avx512
	dst, codes, zeros, scales, table := pointer("dst"), pointer("codes"), pointer("zeros"), pointer("scales"), u.apply(VMOVUPS, pointer("table"))
	repeat("groups", 1, func() {
		high := u.apply(VMULPS, u.apply(VBROADCASTSS, scales), u.apply(VSUBPS, u.apply(VBROADCASTSS, zeros), table))
		u.roundToBF16(high)
		low := u.apply(VPSRLD, Imm(16), high)
		repeat("group", 32, func() {
			pairs := u.apply(VPMOVZXBD, codes)
			even, odd := u.apply(VPERMD, low, pairs), u.apply(VPERMD, high, u.apply(VPSRLD, Imm(4), pairs))
			VMOVUPS(u.apply(VPORD, even, odd), dst)
			advance(codes, 16)
			advance(dst, 64)
		})
		advance(zeros, 4)
		advance(scales, 4)
	})
	end()
}

func expandE4M3() {
	function("expandE4M3", "(dst *uint16, codes *byte, scales *float32, groups, group int) (doubts uint32)")
	Doc("expandE4M3 returns 0 unless it met a NaN, or a product that BF16 may not hold.")
	dst, codes, scales, largestCode, largestProduct := pointer("dst"), pointer("codes"), pointer("scales"), zero(), zero()
	repeat("groups", 1, func() {
		scale := next(scales)
		repeat("group", 16, func() {
			values := loadE4M3(codes)
			for _, v := range values {
				VMULPS(splatFloat(256), v, v)
				VPMAXUD(magnitude(v), largestCode, largestCode)
				VMULPS(scale, v, v)
				VPMAXUD(magnitude(v), largestProduct, largestProduct)
			}
			storeBF16(dst, values)
			advance(codes, 16)
			advance(dst, 32)
		})
	})
	doubts := GP32()
	VPCMPGTD(splatFloat(448), largestCode, largestCode)
	VPCMPGTD(splatFloat(0x1p127), largestProduct, largestProduct)
	VPOR(largestCode, largestProduct, largestProduct)
	VMOVMSKPS(largestProduct, doubts)
	Store(doubts, Return("doubts"))
	end()
}
