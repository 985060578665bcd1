package vector

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// The portable loops are held to the libraries by the fixtures. Here the vector loops are held to them.
func TestVectorLoopsGiveThePortableBits(t *testing.T) {
	eachUnit(t, func(t *testing.T) {
		for seed := range uint64(200) {
			var want map[string][]byte
			portably(func() { want = results(seed) })
			for name, got := range results(seed) {
				if !slices.Equal(got, want[name]) {
					t.Fatalf("seed %d: %s differs", seed, name)
				}
			}
		}
	})
}

// eachUnit runs a test with each vector unit that this processor has.
func eachUnit(t *testing.T, test func(*testing.T)) {
	if !useAVX2 {
		t.Skip("there are no vector loops here")
	}
	if useAVX512 {
		t.Run("AVX-512", test)
		useAVX512 = false
		defer func() { useAVX512 = true }()
	}
	t.Run("AVX2", test)
}

func portably(do func()) {
	useAVX2 = false
	defer func() { useAVX2 = true }()
	do()
}

func results(seed uint64) map[string][]byte {
	r, out := rand.New(rand.NewPCG(seed, 0)), map[string][]byte{}
	floats := func(n int) []float32 {
		values := make([]float32, n)
		for i := range values { // Quarters are ties between codes.
			values[i] = []float32{float32(r.IntN(70)-35) / 4, float32(r.NormFloat64()), float32(math.Ldexp(r.NormFloat64(), r.IntN(30)-18))}[r.IntN(3)]
		}
		values[r.IntN(n)] = math.Float32frombits(signBit)
		return values
	}
	n, group := 2+2*r.IntN(150), 16*(1+r.IntN(3))
	values, scales := floats(n), floats(n/group+1)
	for i, scale := range scales {
		scales[i] = max(scale, -scale, 0.25)
	}
	largest := slices.Clone(scales)
	Largest(largest, values, group)
	quotients := slices.Clone(values)
	Division{BF16: seed&1 != 0, PlusZero: seed&2 != 0}.Divide(quotients, scales, group)
	out["Largest"], out["Divide"] = As[byte](largest), As[byte](quotients)
	for name, code := range map[string]Code{"E4M3": CodeE4M3, "Int4": CodeInt4, "even": CodeE2M1, "zero": CodeE2M1TiesToZero} {
		out[name] = make([]byte, n)
		code.Pack(out[name], values)
	}
	nibbles, bytes := make([]uint16, n), make([]uint16, n)
	(*Nibbles)(floats(16)).Expand(nibbles, out["Int4"], floats(len(scales)), scales, group)
	codes := slices.Clone(out["E4M3"])
	if seed%8 == 0 {
		codes[0] = 0x7f
	}
	if ExpandE4M3(bytes, codes, scales, group) {
		out["finite"] = []byte{1}
	} else {
		out["finite"] = []byte{0}
	}
	out["Expand"], out["ExpandE4M3"] = As[byte](nibbles), As[byte](bytes)

	rows, rank, cols := 1+r.IntN(9), 1+r.IntN(9), 1+r.IntN(100)
	product := floats(rows * (cols + 3))
	AddProduct(Matrix{product, rows, cols, cols + 3}, floats(rows*rank), Matrix{floats(rank * (cols + 5)), rank, cols, cols + 5}, 0.3, seed&1 != 0)
	gap, norm := Distance(values, floats(n))
	halfGap, _ := Distance(nibbles, slices.Concat(nibbles[1:], nibbles[:1]))
	out["AddProduct"], out["Distance"] = As[byte](product), As[byte]([]float32{BF16(float32(gap)), BF16(float32(norm)), BF16(float32(halfGap))})
	return out
}
