package loader_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/kernels/cuda"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/loader"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func onEachDevice(t *testing.T, test func(*testing.T, kernels.Device)) {
	t.Run("cpu", func(t *testing.T) { test(t, cpu.New(0)) })
	t.Run("cuda", func(t *testing.T) {
		device, err := cuda.Open(0)
		if err != nil && os.Getenv("MOECKPT_NEED_GPU") == "" {
			t.Skipf("needs a GPU: %v", err)
		}
		must.OK(t, err)
		defer device.Close()
		test(t, device)
	})
}

// file is in memory, and counts the bytes read from it.
type file struct {
	data []byte
	read atomic.Int64
}

func (f *file) Name() string { return "memory" }
func (f *file) Size() int64  { return int64(len(f.data)) }

func (f *file) ReadAt(p []byte, offset int64) (int, error) {
	f.read.Add(int64(len(p)))
	return bytes.NewReader(f.data).ReadAt(p, offset)
}

// store appends a box of a value, at an odd offset as safetensors may.
func (f *file) store(v shard.Value, box tensor.Box, transposed bool) shard.Chunk {
	block := tensor.NewBlock(v.DType(), box.Size)
	if transposed {
		block.Strides = []int{1, box.Size[0]}
	}
	if err := v.Read(box, block); err != nil {
		panic(err)
	}
	f.data = append(f.data, 0)
	view := tensor.View{Info: tensor.Info{Name: "w", DType: v.DType(), Shape: box.Size}, File: f, Offset: f.Size(), Strides: block.Strides}
	f.data = append(f.data, block.Data...)
	return shard.Chunk{Box: box, View: view}
}

func (f *file) whole(v shard.Value, transposed bool) shard.Value {
	return shard.StoredView(f.store(v, tensor.Whole(v.Shape()), transposed).View)
}

// quarters stores a matrix as four unequal chunks, of which some are transposed. Columns are cut at a multiple of 32.
func (f *file) quarters(v shard.Value, random *rand.Rand) shard.Value {
	all, row, col := tensor.Whole(v.Shape()), 1+random.IntN(v.Shape()[0]-1), 32*(1+random.IntN(v.Shape()[1]/32-1))
	var chunks []shard.Chunk
	for _, rows := range []tensor.Box{all.With(0, 0, row), all.With(0, row, all.Size[0]-row)} {
		for _, box := range []tensor.Box{rows.With(1, 0, col), rows.With(1, col, all.Size[1]-col)} {
			chunks = append(chunks, f.store(v, box, random.IntN(2) == 0))
		}
	}
	return must.Get(shard.NewStored(all.Size, chunks))
}

var shape = tensor.Shape{131, 160}

// weights spans many magnitudes from row to row, and has zeros of both signs.
func weights(dtype tensor.DType, random *rand.Rand) shard.Value {
	values := make([]float32, shape.Elements())
	for i := range values {
		values[i] = float32(math.Ldexp(random.NormFloat64(), -i/shape[1]%9))
	}
	values[3], values[4] = 0, float32(math.Copysign(0, -1))
	return shard.Constant(must.Get(shard.Load(shard.Constant(kernels.FloatBlock(values, shape)), dtype)))
}

// quantised stores a matrix in a scheme, with the i-th of the types that each part may have.
func (f *file) quantised(t *testing.T, v shard.Value, scheme schemes.Scheme, i int, transposed bool) shard.Value {
	var parts []tensor.Block
	for _, part := range scheme.Parts() {
		parts = append(parts, tensor.NewBlock(part.DTypes[min(i, len(part.DTypes)-1)], part.Shape(shape)))
	}
	src := must.Get(shard.Load(v, v.DType()))
	if global, ok := scheme.(schemes.WithGlobals); ok && slices.ContainsFunc(scheme.Parts(), schemes.Part.Global) {
		must.OK(t, global.FillGlobals(parts, shape, func() (float32, error) { return schemes.Largest(src) }))
	}
	must.Get(scheme.Encode(parts, src))
	var stored []shard.Value
	for _, part := range parts {
		stored = append(stored, f.whole(shard.Constant(part), transposed))
	}
	return must.Get(shard.Decode(scheme, stored...))
}

var allSchemes = []schemes.Scheme{
	schemes.FP8{Block: [2]int{128, 128}}, schemes.FP8{Block: [2]int{24, 40}}, schemes.FP8{Block: [2]int{1, 0}, Maker: schemes.CompressedTensors},
	schemes.FP8{Maker: schemes.ModelOpt}, schemes.MXFP8{Maker: schemes.CompressedTensors}, schemes.MXFP4{}, schemes.MXFP4{Maker: schemes.DeepSeekV4},
	schemes.NVFP4{Maker: schemes.ModelOpt}, schemes.NVFP4{Maker: schemes.CompressedTensors},
	schemes.Int4{Group: 32}, schemes.Int4{}, schemes.Int4{Group: 32, Asymmetric: true},
}

// eachScheme calls test for every scheme with every type of scale, and for FP8 transposed as well.
func eachScheme(t *testing.T, test func(t *testing.T, f *file, original, quantised shard.Value, random *rand.Rand)) {
	for n, scheme := range allSchemes {
		for i, dtype := range scheme.Parts()[1].DTypes {
			if _, fp8 := scheme.(schemes.FP8); fp8 && (dtype == tensor.F8E5M2 || dtype == tensor.F8E4M3) {
				continue // No encoder writes these.
			}
			t.Run(fmt.Sprintf("%v-%d-%v", scheme, n, dtype), func(t *testing.T) {
				f, random := new(file), rand.New(rand.NewPCG(uint64(n), uint64(i)))
				original := weights(tensor.BF16, random)
				test(t, f, original, f.quantised(t, original, scheme, i, !schemes.Packed(scheme) && i%2 == 1), random)
			})
		}
	}
}

// pass multiplies by each matrix, holds the products to the host's reading of it, and makes the comparisons.
// It returns the bytes that it read from f.
func pass(t *testing.T, device kernels.Device, budget int64, f *file, matrices []rankview.Weight, comparisons ...*loader.Comparison) int64 {
	t.Helper()
	var want [][]float32
	for _, w := range matrices {
		want = append(want, kernels.Floats(must.Get(shard.Load(w, tensor.F32))))
	}
	f.read.Store(0)
	l := loader.New(t.Context(), device, budget, 3)
	defer l.Close()
	var pieces [][]*loader.Piece
	for n, w := range matrices {
		pieces = append(pieces, l.Plan(n%2, []rankview.Weight{w}, make([]uint64, 1)))
	}
	l.Start(comparisons)
	for n, w := range matrices {
		out, in := w.Len(0), w.Len(1)
		ones := make([]float32, in*in)
		for i := range in {
			ones[i*in+i] = 1
		}
		identity, product := device.NewMatrix(in, in), device.NewMatrix(in, out)
		device.Upload(identity, ones)
		for _, p := range pieces[n] {
			l.Use(p, func(w kernels.Weights) {
				device.Linear(product.ColRange(p.FirstRow, p.Rows), identity, w, kernels.LinearOptions{})
			})
		}
		must.OK(t, l.Err())
		for i, got := range must.Get(device.Download(product)) {
			if row, col := i%out, i/out; got != want[n][row*in+col] {
				t.Fatalf("matrix %d has %v at [%d %d], want %v", n, got, row, col, want[n][row*in+col])
			}
		}
		device.Free(identity, product)
	}
	return f.read.Load()
}

func ranksOf(values ...shard.Value) (all []rankview.Weight) {
	for _, v := range values {
		all = append(all, rankview.FromValue(v))
	}
	return all
}

func comparisonOf(want, got shard.Value) *loader.Comparison {
	return &loader.Comparison{Want: want, Got: got, Box: tensor.Whole(want.Shape())}
}

// changed returns a copy of v with one element changed.
func changed(v shard.Value, at int, change func(float32) float32) shard.Value {
	values := kernels.Floats(must.Get(shard.Load(v, tensor.F32)))
	values[at] = change(values[at])
	return shard.Constant(must.Get(shard.Load(shard.Constant(kernels.FloatBlock(values, v.Shape())), v.DType())))
}

func lastBit(v float32) float32 { return math.Float32frombits(math.Float32bits(v) ^ 1<<16) }

func wantVerdict(t *testing.T, c *loader.Comparison, equal bool) {
	t.Helper()
	if c.Cleared != equal || c.Doubted == equal {
		t.Errorf("cleared %v and doubted %v, for values that are equal: %v", c.Cleared, c.Doubted, equal)
	}
}

// The budget cuts each matrix into three pieces, and holds both sides.
const roomy = 8 * 20 << 10

func TestEverySchemeIsDecodedAndComparedFromOneRead(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		eachScheme(t, func(t *testing.T, f *file, _, quantised shard.Value, random *rand.Rand) {
			plain := f.quarters(quantised, random)
			same := comparisonOf(quantised, plain)
			if read := pass(t, device, roomy, f, ranksOf(quantised, plain), same); read > f.Size() {
				t.Errorf("read %d bytes of %d", read, f.Size())
			}
			wantVerdict(t, same, true)
			for _, at := range []int{0, random.IntN(shape.Elements()), shape.Elements() - 1} {
				wrong := f.quarters(changed(quantised, at, lastBit), random)
				c := comparisonOf(wrong, quantised)
				pass(t, device, roomy, f, ranksOf(quantised), c)
				wantVerdict(t, c, false)
			}
		})
	})
}

func TestRoundingIsJudgedAsOnTheHost(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		eachScheme(t, func(t *testing.T, f *file, original, quantised shard.Value, random *rand.Rand) {
			at, verdicts := random.IntN(shape.Elements()), map[bool]bool{}
			for _, by := range []float32{0, 0.002, 0.02, 0.2, 20} {
				c := comparisonOf(f.whole(changed(original, at, func(v float32) float32 { return v + by }), at%2 == 0), quantised)
				c.Rounded = true
				pass(t, device, roomy, f, ranksOf(quantised, c.Want), c)
				difference, rounding, err := shard.CompareRounded(c.Want, c.Got, c.Box)
				must.OK(t, err)
				wantVerdict(t, c, difference.Count == 0)
				if verdicts[c.Cleared] = true; c.Cleared && !(math.Abs(c.Rounding.Relative()/rounding.Relative()-1) < 1e-4) {
					t.Errorf("the error is %v, want %v", c.Rounding, rounding)
				}
			}
			if len(verdicts) != 2 {
				t.Errorf("all verdicts were %v", verdicts)
			}
		})
	})
}

// A scale that is far too large for its group excuses nothing, wherever the original's chunks cut the group.
func TestAGroupIsJudgedWhole(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		f, random := new(file), rand.New(rand.NewPCG(3, 4))
		original := changed(weights(tensor.BF16, random), 0, func(float32) float32 { return 0 })
		coarse := f.quantised(t, changed(original, 0, func(float32) float32 { return 1e5 }), schemes.FP8{Block: [2]int{1, shape[1]}}, 0, false)
		f.data[shard.Views(coarse)[0].Offset] = 0
		c := comparisonOf(f.quarters(original, random), coarse)
		c.Rounded = true
		pass(t, device, roomy, f, ranksOf(coarse, c.Want), c)
		if difference, _, err := shard.CompareRounded(c.Want, c.Got, c.Box); err != nil || difference.Count == 0 || c.Cleared {
			t.Errorf("cleared: %v; the host finds %d differences, or fails with %v", c.Cleared, difference.Count, err)
		}
	})
}

func TestATransposedMatrixIsNotReadForEachPieceOfTheOther(t *testing.T) {
	f, zeros := new(file), shard.Constant(tensor.NewBlock(tensor.BF16, tensor.Shape{1024, 128}))
	plain, transposed := f.whole(zeros, false), f.whole(zeros, true)
	if read := pass(t, cpu.New(0), roomy, f, ranksOf(plain), comparisonOf(plain, transposed)); read > f.Size() {
		t.Errorf("read %d bytes of %d", read, f.Size())
	}
}

func TestASmallBudgetBoundsTheSchedule(t *testing.T) {
	const rowByRow = 8 * 64
	for rows, onDevice := range map[int]bool{500: true, 1000: false, 3000: false} {
		f := new(file)
		stored := f.whole(shard.Constant(tensor.NewBlock(tensor.BF16, tensor.Shape{rows, 32})), false)
		c := comparisonOf(stored, stored)
		if pass(t, cpu.New(1), rowByRow, f, ranksOf(stored), c); c.Cleared != onDevice {
			t.Errorf("in %d pieces, cleared: %v", rows, c.Cleared)
		}
	}
}

// The skipped piece might have been the one that differs.
func TestNoPieceMayBeSkipped(t *testing.T) {
	f := new(file)
	stored := f.whole(weights(tensor.BF16, rand.New(rand.NewPCG(8, 9))), false)
	l, c := loader.New(t.Context(), cpu.New(0), roomy, 2), comparisonOf(stored, stored)
	defer l.Close()
	pieces := l.Plan(0, ranksOf(stored), make([]uint64, 1))
	l.Start([]*loader.Comparison{c})
	for _, p := range pieces[1:] {
		l.Use(p, func(kernels.Weights) {})
	}
	if must.Fail(t, l.Err(), "order"); c.Cleared {
		t.Error("the comparison was cleared")
	}
}

func TestCastsAndMixedTypes(t *testing.T) {
	floats := []tensor.DType{tensor.BF16, tensor.F16, tensor.F32}
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		random := rand.New(rand.NewPCG(5, 6))
		for _, from := range floats {
			for _, to := range floats {
				f := new(file)
				source := f.quarters(weights(from, random), random)
				cast := f.quarters(shard.Cast(source, to), random)
				edited, rounded, exact := comparisonOf(shard.Cast(source, to), cast), comparisonOf(source, cast), comparisonOf(source, cast)
				rounded.Rounded = true
				pass(t, device, 2*roomy, f, ranksOf(source, shard.Cast(source, to)), edited, rounded, exact)
				wantVerdict(t, edited, true)
				wantVerdict(t, rounded, true)
				wantVerdict(t, exact, to.Holds(from))
			}
		}
	})
}

// randomWindow takes a matrix apart as a framework might.
func randomWindow(w rankview.Weight, random *rand.Rand) rankview.Weight {
	for range random.IntN(4) {
		axis := random.IntN(2)
		n, cut := w.Len(axis), random.IntN(w.Len(axis))
		switch random.IntN(4) {
		case 0:
			w = w.Transpose()
		case 1:
			w = w.Narrow(axis, cut/2, n-cut)
		case 2:
			w = rankview.Join(axis, w.Narrow(axis, cut, n-cut), w.Narrow(axis, 0, cut))
		case 3:
			if step := 2 + cut%2; n >= step {
				w = w.Narrow(axis, 0, n/step*step).Step(axis, cut%step, step)
			}
		}
	}
	return w
}

// Whatever the budget, the pass ends, the matrices are right, and no difference is cleared.
func TestAnyWindowUnderAnyBudget(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		cleared := 0
		for seed := range uint64(60) {
			f, random := new(file), rand.New(rand.NewPCG(seed, 7))
			original := weights(tensor.BF16, random)
			a, b := f.quarters(original, random), f.whole(original, seed%2 == 0)
			if seed%3 == 0 {
				b = f.quantised(t, original, allSchemes[random.IntN(len(allSchemes))], 0, false)
				a = f.quarters(b, random)
			}
			matrices := ranksOf(a, b, a)
			for i, w := range matrices {
				matrices[i] = randomWindow(w, random)
			}
			same, wrong := comparisonOf(a, b), comparisonOf(b, f.quarters(changed(b, random.IntN(shape.Elements()), lastBit), random))
			pass(t, device, 1<<(12+random.IntN(9)), f, matrices, same, wrong)
			if same.Doubted || wrong.Cleared {
				t.Fatalf("seed %d: doubted equal values: %v; cleared unequal ones: %v", seed, same.Doubted, wrong.Cleared)
			}
			if same.Cleared {
				cleared++
			}
		}
		if cleared < 20 {
			t.Errorf("only %d comparisons were made on the device", cleared)
		}
	})
}

// doubled embeds a stored value, but is not that value.
type doubled struct{ *shard.Stored }

func (d doubled) Read(box tensor.Box, dst tensor.Block) error {
	block := tensor.NewBlock(tensor.F32, box.Size)
	if err := d.Stored.Read(box, block); err != nil {
		return err
	}
	values := kernels.Floats(block)
	for i := range values {
		values[i] *= 2
	}
	return kernels.Copy(dst, kernels.FloatBlock(values, box.Size))
}

func TestOtherValuesAreLeftToTheHost(t *testing.T) {
	f := new(file)
	stored := f.whole(weights(tensor.BF16, rand.New(rand.NewPCG(8, 9))), false).(*shard.Stored)
	c := comparisonOf(stored, doubled{stored})
	if pass(t, cpu.New(0), roomy, f, ranksOf(stored, doubled{stored}), c); c.Cleared {
		t.Error("a value was taken for the one that it embeds")
	}
}

// The host refuses to decode these, so a device must not clear them, even against themselves.
func TestBadCodesAreDoubted(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		for _, test := range []struct {
			scheme   schemes.Scheme
			part, at int
			value    byte
		}{{schemes.MXFP4{}, 1, 5, 0xff}, {schemes.MXFP8{}, 0, 5, 0x7f}, {schemes.Int4{Group: 32}, 2, 0, 1}} {
			f := new(file)
			original := weights(tensor.BF16, rand.New(rand.NewPCG(1, 2)))
			plain, bad := f.whole(original, false), f.quantised(t, original, test.scheme, 0, false)
			f.data[int(shard.Views(bad)[test.part].Offset)+test.at] = test.value
			l, c := loader.New(t.Context(), device, roomy, 2), comparisonOf(bad, bad)
			pieces := slices.Concat(l.Plan(0, ranksOf(plain), make([]uint64, 1)), l.Plan(1, ranksOf(bad), make([]uint64, 1)))
			l.Start([]*loader.Comparison{c})
			for _, p := range pieces {
				l.Use(p, func(kernels.Weights) {})
			}
			must.OK(t, l.Err())
			l.Close()
			wantVerdict(t, c, false)
		}
	})
}
