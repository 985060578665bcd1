package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The offsets of the fields of package vector's type codeTable, and its size.
const (
	tableRise    = 0
	tableValue   = 16
	tableToCode  = 32
	tableToValue = 36
	tableLeast   = 40
	tableSpan    = 44
	tableScale   = 48
	tableBytes   = 52
)

// lookUpCodes is the step that finds E4M3 codes in a tile's table. It divides if a weight lies outside the table.
func (q *quantiser) lookUpCodes(stored vector, tile Mem) vector {
	field := func(offset int) vector { return q.apply(VPBROADCASTD, tile.Offset(offset)) }
	lookUp := func(table, base int, index, plus vector) vector {
		found := q.apply(VPSHUFB, index, q.apply(q.repeat16, tile.Offset(table)))
		return q.apply(VPADDW, found, q.apply(VPADDW, field(base), plus))
	}
	size := q.apply(q.and, q.splat(0x7fff_7fff), stored)
	q.jumpIfAbove(q.apply(VPSUBW, field(tableLeast), size), field(tableSpan), "outside")
	sum := lookUp(tableRise, tableToCode, q.apply(q.and, q.splat(0x000f_000f), q.apply(VPSRLW, Imm(3), size)), size)
	words := q.apply(VPSRLW, Imm(4), sum)
	decoded := q.widen(lookUp(tableValue, tableToValue, words, q.apply(q.and, q.splat(0xfff0_fff0), sum)))
	for i, v := range q.widen(size) {
		q.measure(i, v, decoded[i])
	}
	q.addSigns(words, stored)
	JMP(LabelRef("coded"))
	Label("outside")
	VMOVUPS(q.divide(stored, field(tableScale)), words)
	Label("coded")
	return words
}
