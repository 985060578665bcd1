// Package rawpickle owns the pickle byte stream: it parses one into a compact graph, and appends
// opcodes to a new one. Package pickle turns the graph into Go values. A distributed checkpoint's
// index is too large for that, so package dcp works at this level.
package rawpickle

// The opcodes of protocols 2 to 5, named as in Python's pickletools.
const (
	opMark            = '('
	opStop            = '.'
	opPop             = '0'
	opPopMark         = '1'
	opDup             = '2'
	opBinBytes        = 'B'
	opShortBinBytes   = 'C'
	opBinFloat        = 'G'
	opBinInt          = 'J'
	opBinInt1         = 'K'
	opBinInt2         = 'M'
	opNone            = 'N'
	opBinPersID       = 'Q'
	opReduce          = 'R'
	opBinString       = 'T'
	opShortBinString  = 'U'
	opBinUnicode      = 'X'
	opAppend          = 'a'
	opBuild           = 'b'
	opGlobal          = 'c'
	opAppends         = 'e'
	opBinGet          = 'h'
	opLongBinGet      = 'j'
	opBinPut          = 'q'
	opLongBinPut      = 'r'
	opSetItem         = 's'
	opTuple           = 't'
	opSetItems        = 'u'
	opEmptyTuple      = ')'
	opEmptyList       = ']'
	opEmptyDict       = '}'
	opProto           = 0x80
	opNewObj          = 0x81
	opTuple1          = 0x85
	opTuple2          = 0x86
	opTuple3          = 0x87
	opNewTrue         = 0x88
	opNewFalse        = 0x89
	opLong1           = 0x8a
	opShortBinUnicode = 0x8c
	opBinUnicode8     = 0x8d
	opBinBytes8       = 0x8e
	opEmptySet        = 0x8f
	opAddItems        = 0x90
	opFrozenSet       = 0x91
	opNewObjEx        = 0x92
	opStackGlobal     = 0x93
	opMemoize         = 0x94
	opFrame           = 0x95
	opByteArray8      = 0x96
)

// operandSize is the width of the little-endian number that follows an opcode.
var operandSize = [256]uint8{
	opProto: 1, opBinInt1: 1, opLong1: 1, opBinGet: 1, opBinPut: 1,
	opShortBinBytes: 1, opShortBinString: 1, opShortBinUnicode: 1,
	opBinInt2: 2,
	opBinInt:  4, opLongBinGet: 4, opLongBinPut: 4, opBinBytes: 4, opBinString: 4, opBinUnicode: 4,
	opBinFloat: 8, opFrame: 8, opBinUnicode8: 8, opBinBytes8: 8, opByteArray8: 8,
}
