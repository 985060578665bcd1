package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The offsets of the fields of package vector's type stairs, and its size.
const (
	stairsRise    = 0
	stairsValue   = 16
	stairsToCode  = 32
	stairsToValue = 36
	stairsLeast   = 40
	stairsSpan    = 44
	stairsScale   = 48
	stairsBytes   = 52
)

// climb is the step that looks E4M3 codes up in a tile's stairs. It divides if a weight lies outside them.
func (q *quantiser) climb(stored vector, tile Mem) vector {
	field := func(offset int) vector { return q.apply(VPBROADCASTD, tile.Offset(offset)) }
	lookUp := func(table, base int, index, plus vector) vector {
		found := q.apply(VPSHUFB, index, q.apply(q.repeat16, tile.Offset(table)))
		return q.apply(VPADDW, found, q.apply(VPADDW, field(base), plus))
	}
	size := q.apply(q.and, q.splat(0x7fff_7fff), stored)
	q.jumpIfAbove(q.apply(VPSUBW, field(stairsLeast), size), field(stairsSpan), "outside")
	sum := lookUp(stairsRise, stairsToCode, q.apply(q.and, q.splat(0x000f_000f), q.apply(VPSRLW, Imm(3), size)), size)
	words := q.apply(VPSRLW, Imm(4), sum)
	decoded := q.widen(lookUp(stairsValue, stairsToValue, words, q.apply(q.and, q.splat(0xfff0_fff0), sum)))
	for i, v := range q.widen(size) {
		q.measure(i, v, decoded[i])
	}
	q.addSigns(words, stored)
	JMP(LabelRef("coded"))
	Label("outside")
	VMOVUPS(q.divide(stored, field(stairsScale)), words)
	Label("coded")
	return words
}
