package run

import (
	"hash/crc32"

	"github.com/moeckpt/moeckpt/kernels"
)

// A CRC is linear, so that of a file is the XOR of a term for each run of its bytes, in any order.
// Bytes that are never written are zero, and have a term of zero.

// term returns what a run of data adds to the CRC of a whole in which some bytes follow it.
func term(data []byte, following int64) uint32 {
	return shift(^kernels.UpdateCRC32(^uint32(0), data), following)
}

// checksum turns the XOR of all terms of a whole into its CRC-32.
func checksum(terms uint32, size int64) uint32 { return terms ^ ^shift(^uint32(0), size) }

// shift returns a term as it would be with n more bytes after its run: times x^(8n).
func shift(t uint32, n int64) uint32 {
	for digit := 0; n > 0 && t != 0; digit, n = digit+1, n>>8 {
		if n&0xff != 0 {
			t = multiply(t, powers[digit][n&0xff])
		}
	}
	return t
}

// powers[d][k] is x^(8 * k * 256^d), modulo the CRC polynomial.
var powers = func() (table [8][256]uint32) {
	const one, xToThe8 = 1 << 31, 1 << 23 // the bits are reflected
	base := uint32(xToThe8)
	for digit := range table {
		table[digit][0] = one
		for k := 1; k < 256; k++ {
			table[digit][k] = multiply(table[digit][k-1], base)
		}
		base = multiply(table[digit][255], base)
	}
	return table
}()

func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.IEEE&-(b&1)
	}
	return product
}
