package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// foldCRC keeps four vectors of two 128-bit lanes. Each step moves every lane 128 bytes further on,
// by a carry-less multiplication of each half, and adds the data that lies there.
func foldCRC() {
	TEXT("foldCRC", NOSPLIT, "func(state *[128]byte, src *byte, blocks int, factors *[2]uint64)")
	Doc("foldCRC folds a positive number of 128-byte blocks into state, keeping the CRC of the whole.")
	Pragma("noescape")
	state, src, blocks, factors := Mem{Base: argument("state")}, Mem{Base: argument("src")}, argument("blocks"), YMM()
	VBROADCASTI128(Mem{Base: argument("factors")}, factors)
	lanes := []vector{YMM(), YMM(), YMM(), YMM()}
	for i, lane := range lanes {
		VMOVDQU(state.Offset(32*i), lane)
	}
	Label("block")
	for i, lane := range lanes {
		high := YMM()
		VPCLMULQDQ(Imm(0x11), factors, lane, high)
		VPCLMULQDQ(Imm(0x00), factors, lane, lane)
		VPXOR(src.Offset(32*i), high, high)
		VPXOR(high, lane, lane)
	}
	ADDQ(U32(128), src.Base)
	DECQ(blocks)
	JNZ(LabelRef("block"))
	for i, lane := range lanes {
		VMOVDQU(lane, state.Offset(32*i))
	}
	end()
}
