package schemes

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

func encoded(t *testing.T, s Scheme, weights tensor.Block) (parts []tensor.Block, rounded *Error) {
	for _, p := range s.Parts() {
		parts = append(parts, tensor.NewBlock(p.DTypes[0], p.Shape(weights.Shape)))
	}
	if last := s.Parts()[len(parts)-1]; last.Global() {
		must.OK(t, s.(WithGlobals).FillGlobals(parts, weights.Shape, func() (float32, error) { return Largest(weights) }))
	}
	rounded, err := s.Encode(parts, weights)
	must.OK(t, err)
	return parts, rounded
}

// BF16 weights take a short cut that the same weights in F32 do not.
func TestOnePassGivesTheSameBytesAndTheErrorOfDecoding(t *testing.T) {
	all := Set{
		FP8{Block: [2]int{64, 128}}, FP8{Block: [2]int{64, 128}, PowerOfTwo: true}, FP8{Block: [2]int{1, 0}, Maker: CompressedTensors},
		FP8{Maker: CompressedTensors}, FP8{Maker: ModelOpt}, Int4{Group: 32}, Int4{}, Int4{Group: 32, Seven: true},
		NVFP4{CompressedTensors}, NVFP4{ModelOpt}, MXFP8{CompressedTensors}, MXFP8{ModelOpt}, MXFP4{}, MXFP4{DeepSeekV4},
	}
	random, shape := rand.New(rand.NewPCG(1, 0)), tensor.Shape{70, 192}
	for _, size := range []float64{1e-38, 1e-12, 0.02, 3000, 1e30} {
		values := make([]float32, shape.Elements())
		for i := range values[:len(values)-2*shape[1]] { // The last rows stay zero, and some others are 0 or -0.
			values[i] = vector.BF16(float32(math.Ldexp(random.NormFloat64()*size, -random.IntN(16)) * float64(min(1, random.IntN(20)))))
		}
		wide, narrow := kernels.FloatBlock(values, shape), tensor.NewBlock(tensor.BF16, shape)
		must.OK(t, kernels.Copy(narrow, wide))
		for _, s := range all {
			want, _ := encoded(t, s, wide)
			got, rounded := encoded(t, s, narrow)
			for i := range want {
				if !bytes.Equal(got[i].Data, want[i].Data) {
					t.Errorf("%#v, weights of %v: part %d differs", s, size, i)
				}
			}
			if rounded == nil || size < 1e-12 { // Such squares underflow.
				continue
			}
			decoded := tensor.NewBlock(tensor.BF16, shape)
			must.OK(t, s.Decode(decoded, got, [2]int{}))
			actual, err := Distance(narrow, decoded)
			must.OK(t, err)
			if math.Abs(rounded.Gap/actual.Gap-1) > 1e-5 || math.Abs(rounded.Norm/actual.Norm-1) > 1e-5 {
				t.Errorf("%#v, weights of %v: error %v, want %v", s, size, *rounded, actual)
			}
		}
	}
}
