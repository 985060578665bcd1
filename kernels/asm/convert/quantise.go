package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The loops here take BF16 weights to codes in one pass, and measure the error on the way. A register
// of weights is worked on as two of float32, the even weights and the odd ones, which needs no shuffle.

// splitToBF16 is a shorter roundToBF16, by Veltkamp's splitting. A magnitude above 2^112 becomes NaN.
func (u unit) splitToBF16(v vector) {
	spread := u.apply(VMULPS, u.float(1<<16+1), v)
	VSUBPS(spread, v, v)
	VADDPS(spread, v, v)
}

// A codeFormat is how the loops round to one kind of code.
type codeFormat struct {
	name string
	bits int
	// signMagnitude has the loop work on magnitudes, and set each code's top bit to the weight's sign.
	signMagnitude bool
	clamp         func(u unit, quotient vector)
	// round rounds a quotient in place, and returns lanes whose low 16 bits are its code plus bias.
	round func(u unit, quotient vector) vector
	bias  uint32
}

// smallFloat describes floats with so many bits of fraction, whose least normal value is 2^leastExponent.
func smallFloat(name string, bits, fraction, leastExponent int, top float32) codeFormat {
	return codeFormat{
		name: name, bits: bits, signMagnitude: true, bias: uint32(127+leastExponent) << fraction,
		clamp: func(u unit, q vector) { VPMINUD(u.float(top), q, q) },
		// Adding a large enough power of two rounds to the code's step, and leaves the number of steps in the low bits.
		round: func(u unit, q vector) vector {
			power, toAnchor := u.apply(u.and, u.splat(0x7f800000), q), u.float(float32(int(1)<<(23-fraction)))
			VPMAXUD(u.splat(uint32(127+leastExponent)<<23), power, power)
			VFMADD231PS(toAnchor, power, q)
			code := u.apply(VPADDD, q, u.apply(VPSRLD, Imm(uint64(23-fraction)), power))
			VFNMADD231PS(toAnchor, power, q)
			return code
		},
	}
}

var codeFormats = []codeFormat{
	smallFloat("E4M3", 8, 3, -6, 448),
	smallFloat("E2M1", 4, 1, 0, 6),
	{
		name: "Int4", bits: 4,
		clamp: func(u unit, q vector) {
			VMAXPS(u.float(-8), q, q)
			VMINPS(u.float(7), q, q)
		},
		round: func(u unit, q vector) vector {
			anchor := u.float(1<<23 + 8)
			code := u.apply(VADDPS, anchor, q)
			VSUBPS(anchor, code, q)
			return code
		},
	},
}

func quantiseLoops(u unit) {
	for _, f := range codeFormats {
		quantise(u, f)
	}
}

func quantise(u unit, f codeFormat) {
	name := "quantise" + f.name + u.name
	function(name, "(sums *[2][16]float32, codes *byte, weights *uint16, scales *float32, rows, cols, group int, toBF16 bool, plusZero uint16)")
	codes, weights, toBF16, plusZero := pointer("codes"), pointer("weights"), Load(Param("toBF16"), GP8()), u.register()
	word := GP32()
	Load(Param("plusZero"), word)
	VMOVD(word, plusZero.AsX())
	VPBROADCASTW(plusZero.AsX(), plusZero)
	var gaps, norms [2]vector
	for i := range gaps {
		gaps[i], norms[i] = u.zero(), u.zero()
	}
	eachStep(u, func(scale vector) {
		stored := u.apply(VMOVUPS, weights)
		taken := stored
		if f.signMagnitude {
			taken = u.apply(u.and, u.splat(0x7fff_7fff), stored)
		}
		values := [2]vector{u.apply(VPSLLD, Imm(16), taken), u.apply(u.and, u.splat(0xffff_0000), taken)}
		var quotients, lanes [2]vector
		for i, v := range values {
			quotients[i] = u.apply(VDIVPS, scale, v)
			f.clamp(u, quotients[i])
		}
		TESTB(toBF16, toBF16)
		JZ(LabelRef("divided"))
		u.splitToBF16(quotients[0])
		u.splitToBF16(quotients[1])
		Label("divided")
		for i, q := range quotients {
			lanes[i] = f.round(u, q)
			VMULPS(scale, q, q)
			u.splitToBF16(q)
			VSUBPS(values[i], q, q)
			VFMADD231PS(q, q, gaps[i])
			VFMADD231PS(values[i], values[i], norms[i])
		}
		words := u.apply(u.or, u.apply(u.and, u.splat(0xffff), lanes[0]), u.apply(VPSLLD, Imm(16), lanes[1]))
		if f.signMagnitude {
			VPSUBW(u.splat(f.bias*0x1_0001), words, words)
			signs := u.apply(VPSUBW, plusZero, stored) // Taking 1 from -0 clears its sign.
			u.and(stored, signs, signs)
			VPSRLW(Imm(uint64(16-f.bits)), signs, signs)
			u.and(u.splat(0x1_0001<<(f.bits-1)), signs, signs)
			u.or(signs, words, words)
		}
		u.storeCodes(codes, words, f.bits)
		advance(weights, u.bytes)
		advance(codes, u.bytes*f.bits/16)
	})
	sums := pointer("sums")
	VMOVUPS(u.apply(VADDPS, gaps[0], gaps[1]), sums)
	VMOVUPS(u.apply(VADDPS, norms[0], norms[1]), sums.Offset(64))
	end()
}

// eachStep emits the loop over rows that share their scales. The last group of a row may be short.
func eachStep(u unit, step func(scale vector)) {
	repeat("rows", 1, func() {
		scales, cols, scale := pointer("scales"), argument("cols"), u.register()
		Label("group")
		left := argument("group")
		CMPQ(cols, left)
		CMOVQLT(cols, left)
		SUBQ(left, cols)
		VBROADCASTSS(scales, scale)
		advance(scales, 4)
		Label("step")
		step(scale)
		SUBQ(U32(u.bytes/2), left)
		JG(LabelRef("step"))
		TESTQ(cols, cols)
		JNZ(LabelRef("group"))
	})
}

// storeCodes stores a code of 4 or 8 bits from each 16-bit lane.
func (u unit) storeCodes(to Mem, words vector, bits int) {
	if bits == 4 {
		VPMADDWD(u.splat(0x0010_0001), words, words) // low + 16 * high
	}
	switch high := XMM(); {
	case u.bytes == 64 && bits == 8:
		VPMOVWB(words, to)
	case u.bytes == 64:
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

// largestOfTiles has the least of 0x7fff - magnitude found, since only for that is there an instruction.
func largestOfTiles() {
	function("largestOfTiles", "(largest *float32, weights *uint16, rows, cols, group int)")
	largest, top, cols, pitch := pointer("largest"), argument("weights"), argument("cols"), argument("cols")
	SHLQ(Imm(1), pitch)
	sizeBits := avx2.apply(VMOVUPS, splat(0x7fff_7fff))
	Label("tile")
	width, row, least := argument("group"), clone(top), avx2.apply(VMOVUPS, sizeBits)
	CMPQ(cols, width)
	CMOVQLT(cols, width)
	repeat("rows", 1, func() {
		left, v := clone(width), YMM()
		Label("step")
		VMOVDQU(Mem{Base: row, Index: left, Scale: 2, Disp: -32}, v)
		VPANDN(sizeBits, v, v)
		VPMINUW(v, least, least)
		SUBQ(Imm(16), left)
		JG(LabelRef("step"))
		ADDQ(pitch, row)
	})
	found := XMM()
	VEXTRACTI128(Imm(1), least, found)
	VPMINUW(least.AsX(), found, found)
	VPHMINPOSUW(found, found)
	VPXOR(sizeBits.AsX(), found, found)
	VPSLLD(Imm(16), found, found)
	VMOVSS(found, largest)
	advance(largest, 4)
	LEAQ(Mem{Base: top, Index: width, Scale: 2}, top)
	SUBQ(width, cols)
	JG(LabelRef("tile"))
	end()
}
