package vector

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// The portable loops are held to the libraries by the fixtures. Here the vector loops are held to them.
func TestVectorLoopsGiveThePortableBits(t *testing.T) {
	if !useAVX2 {
		t.Skip("there are no vector loops here")
	}
	defer func() { useAVX2 = true }()
	for seed := range uint64(200) {
		useAVX2 = true
		fast := results(seed)
		useAVX2 = false
		for name, want := range results(seed) {
			if !slices.Equal(fast[name], want) {
				t.Fatalf("seed %d: %s differs", seed, name)
			}
		}
	}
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
	quotients, sums := slices.Clone(values), slices.Clone(values)
	Division{BF16: seed&1 != 0, PlusZero: seed&2 != 0}.Divide(quotients, scales, group)
	AddScaled(sums, floats(n), 0.3, seed&1 != 0)
	out["Largest"], out["Divide"], out["AddScaled"] = As[byte](largest), As[byte](quotients), As[byte](sums)
	for name, pack := range map[string]func([]byte, []float32){"E4M3": PackE4M3, "Int4": PackInt4, "even": TiesToEven.PackE2M1, "zero": TiesToZero.PackE2M1} {
		out[name] = make([]byte, n)
		pack(out[name], values)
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

	rank, cols := 1+r.IntN(9), ProductCols*(1+r.IntN(3))
	product := make([]float32, ProductRows*cols)
	Product(product, floats(ProductRows*rank), floats(rank*(cols+5)), cols+5)
	gap, norm := Distance(values, sums)
	halfGap, _ := Distance(nibbles, slices.Concat(nibbles[1:], nibbles[:1]))
	out["Product"], out["Distance"] = As[byte](product), As[byte]([]float32{BF16(float32(gap)), BF16(float32(norm)), BF16(float32(halfGap))})
	return out
}
