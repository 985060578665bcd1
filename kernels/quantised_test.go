package kernels

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

func tilesTouched(n, block, origin int) int { return (origin + n + block - 1) / block }

func decodedFP8(code, scale float64) float64 {
	return nearest(tensor.BF16, nearest(tensor.F32, code*scale))
}

func TestDecodeFP8OfEveryCode(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		r := seeded()
		scales := []float32{0, 1, -1, 0x1p-149, 0x1p-126, 0x1p-118, 0x1p-117, 0x1p118, 0x1p119, 1 + 0x1p-8,
			float32(math.NaN()), float32(math.Inf(1))}
		for range 300 {
			scales = append(scales, math.Float32frombits(r.Uint32N(245<<23)))
		}
		// Only the first of these can stay in the vector code.
		finiteCodes := blockOf(tensor.F8E4M3, everyPattern(tensor.F8E4M3), 4, 64)
		finiteCodes.Data[0x7f], finiteCodes.Data[0xff] = 0, 0
		for _, codes := range []tensor.Block{finiteCodes, blockOf(tensor.F8E4M3, everyPattern(tensor.F8E4M3), 4, 64)} {
			for _, scale := range scales {
				dst, one := tensor.NewBlock(tensor.BF16, codes.Shape), FloatBlock([]float32{scale}, tensor.Shape{1, 1})
				checkWrites(t, dst, func() error { return DecodeFP8(dst, codes, one, [2]int{128, 128}, [2]int{}) },
					func(i int) float64 { return decodedFP8(valueAt(codes, i), float64(scale)) })
			}
		}
	})
}

func TestDecodeFP8WithAnyTilesAndStrides(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		r := seeded()
		for range 200 {
			rows, cols := pick(r, 0, 1, 5, 70, 131), pick(r, 0, 1, 16, 64, 150)
			block := [2]int{pick(r, 1, 4, 50, 128), pick(r, 1, 4, 50, 128)}
			origin := [2]int{r.IntN(block[0]), r.IntN(block[1])}
			dst, codes := scattered(r, pick(r, tensor.BF16, tensor.BF16, tensor.F16, tensor.F32), rows, cols), tame(scattered(r, tensor.F8E4M3, rows, cols))
			scales := tame(scattered(r, pick(r, tensor.F32, tensor.BF16, tensor.F16),
				tilesTouched(rows, block[0], origin[0]), tilesTouched(cols, block[1], origin[1])))
			checkWrites(t, dst, func() error { return DecodeFP8(dst, codes, scales, block, origin) }, func(i int) float64 {
				scale := valueAt(scales, (i/cols+origin[0])/block[0]*scales.Shape[1]+(i%cols+origin[1])/block[1])
				return nearest(dst.DType, decodedFP8(valueAt(codes, i), scale))
			})
		}
	})
}

func decodedMXFP4(codes, scales tensor.Block, i int) float64 {
	code := element(codes, i/2)[0] >> (i % 2 * 4) & 15
	value := float64(code&1) / 2
	if exponent := int(code >> 1 & 3); exponent > 0 {
		value = math.Ldexp(1+value, exponent-1)
	}
	return math.Ldexp(value, int(element(scales, i/32)[0])-127) * (1 - 2*float64(code>>3))
}

func TestDecodeMXFP4OfEveryByteAndScale(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		codes, dst := blockOf(tensor.U8, everyPattern(tensor.U8), 2, 128), tensor.NewBlock(tensor.BF16, tensor.Shape{2, 256})
		for scale := range uint64(256) {
			scales := blockOf(tensor.U8, slices.Repeat([]uint64{scale}, 16), 2, 8)
			decode := func() error { return DecodeMXFP4(dst, codes, scales) }
			switch scale {
			case 255:
				must.Fail(t, decode(), "scale 255 means NaN")
			case 253, 254:
				must.Fail(t, decode(), "overflows BF16")
				small := blockOf(tensor.U8, slices.Repeat([]uint64{0xb1}, 256), 2, 128)
				checkWrites(t, dst, func() error { return DecodeMXFP4(dst, small, scales) },
					func(i int) float64 { return decodedMXFP4(small, scales, i) })
			default:
				checkWrites(t, dst, decode, func(i int) float64 { return decodedMXFP4(codes, scales, i) })
			}
		}
	})
}

func TestDecodeMXFP4WithAnyStrides(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		r := seeded()
		for range 200 {
			rows, groups := pick(r, 0, 1, 9, 64, 75), pick(r, 0, 1, 3, 4, 9)
			dst := scattered(r, pick(r, tensor.BF16, tensor.BF16, tensor.F32), rows, 32*groups)
			codes, scales := scattered(r, tensor.U8, rows, 16*groups), tame(scattered(r, tensor.U8, rows, groups))
			checkWrites(t, dst, func() error { return DecodeMXFP4(dst, codes, scales) },
				func(i int) float64 { return decodedMXFP4(codes, scales, i) })
		}
	})
}

func TestEncodeFP8WithAnyTilesAndStrides(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		r := seeded()
		for range 100 {
			rows, cols := pick(r, 0, 1, 5, 131), pick(r, 0, 1, 16, 150)
			block := [2]int{pick(r, 1, 4, 50, 128), pick(r, 1, 4, 50, 128)}
			src, codes := tame(scattered(r, pick(r, tensor.BF16, tensor.F16, tensor.F32), rows, cols)), scattered(r, tensor.F8E4M3, rows, cols)
			scales := scattered(r, tensor.F32, tilesTouched(rows, block[0], 0), tilesTouched(cols, block[1], 0))
			tileOf := func(i int) int { return i/cols/block[0]*scales.Shape[1] + i%cols/block[1] }
			want := make([]float64, scales.Shape.Elements())
			for i := range rows * cols {
				want[tileOf(i)] = max(want[tileOf(i)], nearest(tensor.F32, math.Abs(valueAt(src, i))/448))
			}
			for i, scale := range want {
				if scale == 0 {
					want[i] = 1
				}
			}
			checkWrites(t, scales, func() error { return EncodeFP8(tensor.Block{}, scales, src, block) },
				func(i int) float64 { return want[i] })
			checkWrites(t, codes, func() error { return EncodeFP8(codes, scales, src, block) }, func(i int) float64 {
				return nearest(tensor.F8E4M3, nearest(tensor.F32, valueAt(src, i)/want[tileOf(i)]))
			})
		}
	})
}

// F16 holds every tie between two codes. With 448 the largest value, the scale is 1.
func TestEncodeFP8OfEveryF16InRange(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		patterns := slices.DeleteFunc(everyPattern(tensor.F16), func(bits uint64) bool { return bits&0x7fff > 0x5f00 })
		src := blockOf(tensor.F16, patterns, 1, len(patterns))
		codes, scales := tensor.NewBlock(tensor.F8E4M3, src.Shape), tensor.NewBlock(tensor.F32, tensor.Shape{1, 1})
		checkWrites(t, codes, func() error { return EncodeFP8(codes, scales, src, [2]int{1, len(patterns)}) },
			func(i int) float64 { return nearest(tensor.F8E4M3, valueAt(src, i)) })
	})
}

func TestEncodeFP8OfZeros(t *testing.T) {
	shape, scale := tensor.Shape{4, 32}, []float32{0}
	codes := scattered(seeded(), tensor.F8E4M3, shape...)
	checkWrites(t, codes, func() error {
		return EncodeFP8(codes, FloatBlock(scale, tensor.Shape{1, 1}), tensor.NewBlock(tensor.BF16, shape), [2]int{128, 128})
	}, func(int) float64 { return 0 })
	if scale[0] != 1 {
		t.Errorf("scale %v, want 1", scale[0])
	}
}

func TestQuantisedFormatsRefuseBadInput(t *testing.T) {
	filled := func(dtype tensor.DType, bits uint64, rows, cols int) tensor.Block {
		return blockOf(dtype, slices.Repeat([]uint64{bits}, rows*cols), rows, cols)
	}
	eachImplementation(t, func(t *testing.T) {
		values, codes, scales := filled(tensor.BF16, 0, 2, 32), filled(tensor.F8E4M3, 0x7e, 2, 32), filled(tensor.F32, 0, 1, 1)
		block, corner := [2]int{32, 32}, [2]int{}
		for want, err := range map[string]error{
			"shape [1 1], want [1 2]":   DecodeFP8(values, codes, scales, block, [2]int{0, 1}),
			"origin [32 0]":             DecodeFP8(values, codes, scales, block, [2]int{32, 0}),
			"block [0 32]":              DecodeFP8(values, codes, scales, [2]int{0, 32}, corner),
			"dtype BF16, want F8_E4M3":  DecodeFP8(values, values, scales, block, corner),
			"dtype U8, want a float":    DecodeFP8(values, codes, filled(tensor.U8, 0, 1, 1), block, corner),
			"want at most 32 bits":      DecodeFP8(values, codes, filled(tensor.F64, 0, 1, 1), block, corner),
			"to shape [1 32]":           DecodeFP8(filled(tensor.BF16, 0, 1, 32), codes, scales, block, corner),
			"cannot cast BF16 to F8":    DecodeFP8(codes, codes, scales, block, corner),
			"overflows BF16":            DecodeFP8(values, codes, filled(tensor.F8E8M0, 247, 1, 1), block, corner),
			"114688 overflows F16":      DecodeFP8(filled(tensor.F16, 0, 2, 32), codes, filled(tensor.F8E8M0, 135, 1, 1), block, corner),
			"magnitude NaN":             EncodeFP8(codes, scales, filled(tensor.BF16, 0xffc0, 2, 32), block),
			"magnitude +Inf":            EncodeFP8(codes, scales, filled(tensor.F16, 0xfc00, 2, 32), block),
			"dtype BF16, want F32":      EncodeFP8(codes, filled(tensor.BF16, 0, 1, 1), values, block),
			"cannot encode shape [1 3]": EncodeFP8(codes, scales, filled(tensor.BF16, 0, 1, 3), block),
			"scales [2 2]: want":        DecodeMXFP4(values, filled(tensor.U8, 0, 2, 16), filled(tensor.U8, 0, 2, 2)),
			"shape [1], want 2 axes":    DecodeMXFP4(values, blockOf(tensor.U8, []uint64{0}, 1), filled(tensor.U8, 0, 2, 1)),
		} {
			must.Fail(t, err, want)
		}
	})
}

// readTensors loads every tensor of a Hugging Face fixture.
func readTensors(t *testing.T, fixture string) map[string]tensor.Block {
	paths, err := filepath.Glob(filepath.Join(fixtures.Path(t, fixture), "model*.safetensors"))
	must.OK(t, err)
	tensors := map[string]tensor.Block{}
	for _, path := range paths {
		file, err := os.ReadFile(path)
		must.OK(t, err)
		start := 8 + binary.LittleEndian.Uint64(file)
		var header map[string]struct {
			tensor.Info
			Offsets [2]uint64 `json:"data_offsets"`
		}
		must.OK(t, json.Unmarshal(file[8:start], &header))
		for name, entry := range header {
			tensors[name] = tensor.BlockOf(file[start+entry.Offsets[0]:], entry.DType, entry.Shape)
		}
	}
	return tensors
}

// checkTwin compares what decode makes of each tensor named with the suffix to what transformers made of it.
func checkTwin(t *testing.T, fixture, suffix string, decode func(dst tensor.Block, stored func(suffix string) tensor.Block)) {
	stored, twin := readTensors(t, fixture), readTensors(t, fixture+"-dequantised")
	eachImplementation(t, func(t *testing.T) {
		compared := 0
		for name, want := range twin {
			if _, ok := stored[name+suffix]; !ok {
				continue
			}
			got := tensor.NewBlock(want.DType, want.Shape)
			decode(got, func(suffix string) tensor.Block { return stored[name+suffix] })
			if compared++; !bytes.Equal(got.Data, want.Data) {
				t.Errorf("%s differs", name)
			}
		}
		if compared < 4 {
			t.Errorf("compared only %d tensors", compared)
		}
	})
}

func TestDecodeFP8MatchesTransformers(t *testing.T) {
	checkTwin(t, "hf/deepseek_v3-fp8", "_scale_inv", func(dst tensor.Block, stored func(string) tensor.Block) {
		must.OK(t, DecodeFP8(dst, stored(""), stored("_scale_inv"), [2]int{4, 4}, [2]int{}))
	})
}

func TestDecodeMXFP4MatchesTransformers(t *testing.T) {
	checkTwin(t, "hf/gpt_oss-mxfp4", "_blocks", func(dst tensor.Block, stored func(string) tensor.Block) {
		in, out := dst.Shape[1], dst.Shape[2]
		for e := range dst.Shape[0] {
			expert := func(stack tensor.Block, rows, cols int) tensor.Block {
				return tensor.BlockOf(stack.Data[e*stack.Strides[0]*stack.DType.Size():], stack.DType, tensor.Shape{rows, cols})
			}
			must.OK(t, DecodeMXFP4(transposedBlock(expert(dst, in, out)),
				expert(stored("_blocks"), out, in/2), expert(stored("_scales"), out, in/32)))
		}
	})
}
