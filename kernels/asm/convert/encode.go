package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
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
		q := newQuantiser(u, f, "quantise"+f.name)
		q.eachStep(4, func(stored vector, scale Mem) vector { return q.divide(stored, u.apply(VBROADCASTSS, scale)) })
	}
	q := newQuantiser(u, codeFormats[0], "lookUpE4M3")
	q.eachStep(tableBytes, q.lookUpCodes)
}

// A quantiser emits one function.
type quantiser struct {
	unit
	format      codeFormat
	toBF16      reg.Register
	plusZero    vector
	gaps, norms [2]vector
}

func newQuantiser(u unit, f codeFormat, name string) *quantiser {
	function(name+u.name, "(sums *[2][16]float32, codes *byte, weights *uint16, tiles *byte, rows, cols, group int, toBF16 bool, plusZero uint16)")
	q := &quantiser{u, f, Load(Param("toBF16"), GP8()), u.register(), [2]vector{u.zero(), u.zero()}, [2]vector{u.zero(), u.zero()}}
	VMOVD(Load(Param("plusZero"), GP32()), q.plusZero.AsX())
	VPBROADCASTW(q.plusZero.AsX(), q.plusZero)
	return q
}

// eachStep emits the loop over rows that share their tiles, of which the last may be narrow. The
// argument tiles has so many bytes for each. step returns a code in the lane of each weight.
func (q *quantiser) eachStep(tileBytes int, step func(stored vector, tile Mem) vector) {
	codes, weights := pointer("codes"), pointer("weights")
	repeat("rows", 1, func() {
		tile, cols := pointer("tiles"), argument("cols")
		Label("group")
		left := argument("group")
		CMPQ(cols, left)
		CMOVQLT(cols, left)
		SUBQ(left, cols)
		Label("step")
		stored := q.apply(VMOVUPS, weights)
		q.storeCodes(codes, step(stored, tile), q.format.bits)
		advance(weights, q.bytes)
		advance(codes, q.bytes*q.format.bits/16)
		SUBQ(U32(q.bytes/2), left)
		JG(LabelRef("step"))
		advance(tile, tileBytes)
		TESTQ(cols, cols)
		JNZ(LabelRef("group"))
	})
	sums := pointer("sums")
	VMOVUPS(q.apply(VADDPS, q.gaps[0], q.gaps[1]), sums)
	VMOVUPS(q.apply(VADDPS, q.norms[0], q.norms[1]), sums.Offset(64))
	end()
}

// widen returns the even and the odd BF16 values as float32.
func (u unit) widen(halves vector) [2]vector {
	return [2]vector{u.apply(VPSLLD, Imm(16), halves), u.apply(u.and, u.splat(0xffff_0000), halves)}
}

// measure adds to the sums of the even or the odd weights. It spoils decoded.
func (q *quantiser) measure(odd int, weights, decoded vector) {
	VSUBPS(weights, decoded, decoded)
	VFMADD231PS(decoded, decoded, q.gaps[odd])
	VFMADD231PS(weights, weights, q.norms[odd])
}

// addSigns sets the top bit of each code to that of its lane of signs.
func (q *quantiser) addSigns(words, signs vector) {
	bits := q.format.bits
	q.or(q.apply(q.and, q.splat(0x1_0001<<(bits-1)), q.apply(VPSRLW, Imm(uint64(16-bits)), signs)), words, words)
}

// divide is the step for any weights and any kind of code.
func (q *quantiser) divide(stored, scale vector) (words vector) {
	f, taken := q.format, stored
	if f.signMagnitude {
		taken = q.apply(q.and, q.splat(0x7fff_7fff), stored)
	}
	var quotients, lanes [2]vector
	values := q.widen(taken)
	for i, v := range values {
		quotients[i] = q.apply(VDIVPS, scale, v)
		f.clamp(q.unit, quotients[i])
	}
	TESTB(q.toBF16, q.toBF16)
	JZ(LabelRef("divided"))
	q.splitToBF16(quotients[0])
	q.splitToBF16(quotients[1])
	Label("divided")
	for i, v := range quotients {
		lanes[i] = f.round(q.unit, v)
		VMULPS(scale, v, v)
		q.splitToBF16(v)
		q.measure(i, values[i], v)
	}
	words = q.apply(q.or, q.apply(q.and, q.splat(0xffff), lanes[0]), q.apply(VPSLLD, Imm(16), lanes[1]))
	if f.signMagnitude {
		VPSUBW(q.splat(f.bias*0x1_0001), words, words)
		q.addSigns(words, q.apply(q.and, stored, q.apply(VPSUBW, q.plusZero, stored))) // Taking 1 from -0 clears its sign.
	}
	return words
}

// largestOfTiles looks for the least 0x7fff - magnitude, since an instruction finds the least lane but none the greatest.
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
