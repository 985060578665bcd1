package vector

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func widened(weights []uint16) []float32 {
	values := make([]float32, len(weights))
	for i, w := range weights {
		values[i] = math.Float32frombits(uint32(w) << 16)
	}
	return values
}

// inSteps is what Quantise must equal.
func inSteps(r Rows, code Code, scales []float32, d Division) (codes []byte, gap, norm float64) {
	for weights := range slices.Chunk(r.Weights, r.Cols) {
		values, row, decoded, zeros := widened(weights), make([]byte, r.Cols), make([]uint16, r.Cols), make([]float32, len(scales))
		d.Divide(values, scales, r.Group)
		switch code.Pack(row, values); code {
		case CodeE4M3:
			ExpandE4M3(decoded, row, scales, r.Group)
		case CodeE2M1:
			row = row[:r.Cols/2]
			(&Nibbles{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}).Expand(decoded, row, zeros, scales, r.Group)
		case CodeInt4:
			row = row[:r.Cols/2]
			(&Nibbles{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}).Expand(decoded, row, zeros, scales, r.Group)
		}
		ownGap, ownNorm := Distance(weights, decoded)
		codes, gap, norm = append(codes, row...), gap+ownGap, norm+ownNorm
	}
	return codes, gap, norm
}

func checkQuantise(t *testing.T, r Rows, scales []float32) {
	t.Helper()
	for _, code := range []Code{CodeE4M3, CodeInt4, CodeE2M1} {
		for _, d := range []Division{{}, {PlusZero: true}, {BF16: true}, {BF16: true, PlusZero: true}} {
			if code == CodeE2M1 && d.BF16 {
				continue
			}
			var want []byte
			var wantGap, wantNorm float64
			portably(func() { want, wantGap, wantNorm = inSteps(r, code, scales, d) })
			got := append(make([]byte, len(want)), 0xa5)
			gap, norm, ok := r.Quantise(got, code, scales, d)
			if !ok || !slices.Equal(got, append(want, 0xa5)) {
				t.Fatalf("code %d, %+v, scales %v: the codes differ; ok is %v", code, d, scales, ok)
			}
			if math.Abs(gap-wantGap) > 1e-4*wantGap || math.Abs(norm-wantNorm) > 1e-4*wantNorm {
				t.Fatalf("code %d, %+v, scales %v: error %v of %v, want %v of %v", code, d, scales, gap, norm, wantGap, wantNorm)
			}
		}
	}
}

func TestQuantiseGivesThePortableCodeOfEveryWeight(t *testing.T) {
	var weights []uint16
	for size := range uint16(0x4800) { // up to 2^17, which saturates under every scale
		weights = append(weights, size, size|0x8000)
	}
	eachUnit(t, func(t *testing.T) {
		for _, scale := range []float32{1, 0.75, 1.0 / 448, 0.3, 0x1p-127, 1024} {
			checkQuantise(t, Rows{weights, 64, 64}, []float32{scale})
			slices.Reverse(weights) // The even and the odd weights take different ways.
		}
	})
}

func TestQuantiseAndLargestFollowTheTiles(t *testing.T) {
	eachUnit(t, func(t *testing.T) {
		for seed := range uint64(100) {
			random := rand.New(rand.NewPCG(seed, 0))
			r := Rows{Cols: 16 << (seed & 1) * (1 + random.IntN(9)), Group: 16 << (seed & 1) * (1 + random.IntN(4))}
			for range r.Cols * (1 + random.IntN(4)) {
				r.Weights = append(r.Weights, half(float32(random.NormFloat64())))
			}
			want, scales := make([]float32, r.tiles()), make([]float32, r.tiles())
			for row := range slices.Chunk(r.Weights, r.Cols) {
				Largest(want, widened(row), r.Group)
			}
			if !r.Largest(scales) || !slices.Equal(scales, want) {
				t.Fatalf("seed %d: largest %v, want %v", seed, scales, want)
			}
			for i := range scales {
				scales[i] /= []float32{6, 7.5, 448}[seed%3]
			}
			checkQuantise(t, r, scales)
		}
	})
}

func TestQuantiseDeclinesWhatItWouldGetWrong(t *testing.T) {
	eachUnit(t, func(t *testing.T) {
		r, codes := Rows{make([]uint16, 32), 32, 32}, make([]byte, 32)
		for _, scale := range []float32{0, -1, 2048, float32(math.NaN())} {
			if _, _, ok := r.Quantise(codes, CodeE4M3, []float32{scale}, Division{}); ok {
				t.Errorf("it took the scale %v", scale)
			}
		}
		r.Weights[7] = half(1e30)
		if _, _, ok := r.Quantise(codes, CodeE4M3, []float32{1}, Division{}); ok {
			t.Error("it took a weight whose square overflows")
		}
	})
}

func BenchmarkQuantise(b *testing.B) {
	r := Rows{make([]uint16, 128*2048), 2048, 128}
	for i := range r.Weights {
		r.Weights[i] = half(float32(rand.NormFloat64()))
	}
	codes, scales := make([]byte, len(r.Weights)), slices.Repeat([]float32{0.01}, r.tiles())
	b.SetBytes(int64(2 * len(r.Weights)))
	for b.Loop() {
		r.Quantise(codes, CodeE4M3, scales, Division{})
	}
}

// Large tiles take another way to E4M3 codes, which depends on where the scale puts the ties.
func TestLargeTilesGiveThePortableCodesUnderManyScales(t *testing.T) {
	eachUnit(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(3, 0))
		for round := range 128 {
			r, scales := Rows{Cols: 256, Group: 128}, []float32{float32(128+round) / 256 / 448, float32(math.Ldexp(1+random.Float64(), random.IntN(40)-32))}
			for i := range 64 * r.Cols { // Each tile has every size from far below its least normal code to just beyond its greatest.
				tile, place := i/r.Group%2, i/r.Cols*r.Group+i%r.Group
				r.Weights = append(r.Weights, half(scales[tile]*0x1p-8)+uint16(place%2150|random.IntN(2)<<15))
			}
			d := Division{BF16: round&1 != 0}
			want, wantGap, _ := inSteps(r, CodeE4M3, scales, d)
			got := make([]byte, len(want))
			if gap, _, ok := r.Quantise(got, CodeE4M3, scales, d); !ok || !slices.Equal(got, want) || math.Abs(gap/wantGap-1) > 1e-4 {
				t.Fatalf("scales %v, %+v: the codes differ, or the error %v from %v", scales, d, gap, wantGap)
			}
		}
	})
}
