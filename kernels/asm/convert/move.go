package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func copyShortRows() {
	begin("copyShortRows", "", "", "copies rows of a multiple of 32 bytes.")
	walk{cols: 32, dstBytes: 32, srcBytes: 32}.each(func(dst, src Mem) {
		v := YMM()
		VMOVDQU(src, v)
		VMOVDQU(v, dst)
	})
	end()
}

func gatherHalves() {
	begin("gatherHalves", "", "", "packs every other 16-bit value, a multiple of 16 a row.",
		"It reads the two bytes after each row.")
	low := YMM()
	VMOVDQU(splat(0xffff), low)
	walk{cols: 16, dstBytes: 32, srcBytes: 64}.each(func(dst, src Mem) {
		a, b := YMM(), YMM()
		VPAND(src, low, a)
		VPAND(src.Offset(32), low, b)
		VMOVDQU(packHalves(a, b), dst)
	})
	end()
}

// scatterHalves is scalar: AVX2 has no masked store for 16-bit values, and writing the gaps back
// could undo what another thread puts there.
func scatterHalves() {
	begin("scatterHalves", "", "", "stores 16-bit values, a multiple of 16 a row, in every other place.")
	walk{cols: 16, dstBytes: 64, srcBytes: 32}.each(func(dst, src Mem) {
		for i := 0; i < 16; i += 2 {
			pair := GP32()
			MOVL(src.Offset(2*i), pair)
			MOVW(pair.As16(), dst.Offset(4*i))
			SHRL(Imm(16), pair)
			MOVW(pair.As16(), dst.Offset(4*i+4))
		}
	})
	RET()
}

var banks = [2][]reg.VecPhysical{
	{reg.Y0, reg.Y1, reg.Y2, reg.Y3, reg.Y4, reg.Y5, reg.Y6, reg.Y7},
	{reg.Y8, reg.Y9, reg.Y10, reg.Y11, reg.Y12, reg.Y13, reg.Y14, reg.Y15},
}

// transpose emits the loop for elements of size bytes. A step writes 32 bytes to each of a few
// rows, and steps follow those rows, so that cache lines are completed at once whatever the pitch.
func transpose(size int) {
	height, width := min(16/size, 8), 32/size
	begin(fmt.Sprint("transpose", 8*size), "", "",
		fmt.Sprintf("sets dst[r][c] to src[c][r], for a multiple of %d rows and of %d columns.", height, width))
	dstBand, dstPitch, srcBand, srcPitch := argument("dst"), argument("dstPitch"), argument("src"), argument("srcPitch")
	rows, half := argument("rows"), GP64()
	IMUL3Q(Imm(uint64(width/2)), srcPitch, half)

	Label("band")
	dst, src, cols := clone(dstBand), clone(srcBand), argument("cols")
	Label("step")
	// The registers are chosen by hand, since the allocator strays into those of AVX-512 here.
	v, spare := banks[0][:height], banks[1][:height]
	loadRows := func(into []reg.VecPhysical) {
		for _, r := range into {
			loadRowPair(size, r, Mem{Base: src}, Mem{Base: src, Index: half, Scale: 1})
			ADDQ(srcPitch, src)
		}
	}
	loadRows(v)
	if size == 1 { // Bytes fill half of each lane, so twice as many rows go into each register.
		for i := range v {
			loadRows(spare[:1])
			VPUNPCKLBW(spare[0], v[i], v[i])
		}
	}
	ADDQ(half, src)
	for n := 1; n < height; n *= 2 {
		riffle(size, spare, v)
		v, spare = spare, v
	}
	out := clone(dst)
	for i := range v {
		VMOVDQU(v[i], Mem{Base: out})
		ADDQ(dstPitch, out)
	}
	ADDQ(Imm(32), dst)
	SUBQ(Imm(uint64(width)), cols)
	JG(LabelRef("step"))

	LEAQ(Mem{Base: dstBand, Index: dstPitch, Scale: uint8(height)}, dstBand)
	ADDQ(Imm(uint64(height*size)), srcBand)
	SUBQ(Imm(uint64(height)), rows)
	JG(LabelRef("band"))
	end()
}

// loadRowPair fills each 128-bit lane from one row: 8 elements of one byte, or else 16 bytes.
func loadRowPair(size int, v reg.VecPhysical, low, high Mem) {
	if size > 1 {
		VMOVDQU(low, v.AsX())
		VINSERTI128(Imm(1), high, v, v)
		return
	}
	other := reg.Y15
	VMOVQ(low, v.AsX())
	VPBROADCASTQ(high, other)
	VPBLENDD(Imm(0xf0), other, v, v)
}

// riffle interleaves the first half of the registers with the second. It moves one bit of each
// element's row number into its column number and one back, so a few rounds transpose each lane.
func riffle(size int, out, in []reg.VecPhysical) {
	unpack := map[int][2]func(...Op){
		1: {VPUNPCKLBW, VPUNPCKHBW},
		2: {VPUNPCKLWD, VPUNPCKHWD},
		4: {VPUNPCKLDQ, VPUNPCKHDQ},
	}
	for i := range len(in) / 2 {
		for j, interleave := range unpack[size] {
			interleave(in[i+len(in)/2], in[i], out[2*i+j])
		}
	}
}
