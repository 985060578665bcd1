package verify_test

import (
	"fmt"
	"sync"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/region"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// metered counts the memory that is held on a device.
type metered struct {
	region.Device
	mu                                                 sync.Mutex
	weights, peakWeights, activations, peakActivations int
	// attended counts pairs of positions, in sequences of up to longest.
	attended, longest int
}

func (d *metered) hold(w kernels.Weights, sign int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.weights += sign * w.Count * w.Out * w.In * w.DType.Size()
	d.peakWeights = max(d.peakWeights, d.weights)
}

func (d *metered) NewWeights(dtype tensor.DType, count, out, in int) kernels.Weights {
	w := d.Device.NewWeights(dtype, count, out, in)
	d.hold(w, 1)
	return w
}

func (d *metered) FreeWeights(w kernels.Weights) {
	d.hold(w, -1)
	d.Device.FreeWeights(w)
}

func (d *metered) NewMatrix(rows, cols int) kernels.Matrix {
	d.activations += 4 * rows * cols
	d.peakActivations = max(d.peakActivations, d.activations)
	return d.Device.NewMatrix(rows, cols)
}

func (d *metered) Free(matrices ...kernels.Matrix) {
	for _, m := range matrices {
		d.activations -= 4 * m.Rows * m.Cols
	}
	d.Device.Free(matrices...)
}

func (d *metered) wantEmpty(t *testing.T) {
	t.Helper()
	if d.weights != 0 || d.activations != 0 {
		t.Errorf("%d bytes of weights and %d of activations were not freed", d.weights, d.activations)
	}
}

// The least limit is below the size of one expert's matrix.
func TestWeightsStreamInPiecesOfAnySize(t *testing.T) {
	for _, name := range []string{"megatron/gpt_oss-torch_dist-tp2-ep2-etp1-grouped", "mindspeed/longcat_flash-tp2-pp2-ep2-grouped"} {
		twin := twinOf(name)
		a, b := fixture(t, twin), open(t, fixtures.Path(t, name), fixtures.Path(t, twin))
		want := run(t, a, b, verify.Options{})
		wantOK(t, want)
		for n, limit := range []int{8 << 10, 1 << 10, 16 << 10, 64 << 10} {
			device := &metered{Device: cpu.New(0)}
			o := verify.Options{Device: on(device), Jobs: 1 + 7*(n%2)}
			if n == 0 { // A program's own device may know nothing of stored bytes.
				o.Device = on(struct{ kernels.Device }{device})
			}
			got := run(t, a, b, verify.WithWeightLimit(o, int64(limit)))
			if device.wantEmpty(t); device.peakWeights > limit {
				t.Errorf("held %d bytes under a limit of %d", device.peakWeights, limit)
			}
			if difference := cmp.Diff(want, got); difference != "" {
				t.Errorf("limit %d: %s", limit, difference)
			}
		}
	}
}

// The usual tokens take 20 MB of activations in this model, and the program leaves 4 MB of the limit.
func TestMaxMemoryIsKeptOrRefused(t *testing.T) {
	config := editedConfig(t, "hf/mixtral", keys{
		"num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 8, "num_local_experts": 128, "num_experts_per_tok": 4,
	})
	a := open(t, synth(t, config, 0, 1), "")
	faulty := withLayer(a, 0, func(l *verify.Layer) { e := shares(l, 77)[0]; e.Up = swapped(e.Up, 0, 2) })
	device := &metered{Device: cpu.New(0)}
	report, err := verify.Run(t.Context(), a, faulty, verify.Options{Device: on(device), MaxMemory: 53 << 20})
	must.OK(t, err)
	wantText(t, report, false, "layer 0 moe expert 77", "to stay under --max-memory", "the usual 256 and 16 need")
	if device.peakActivations > 4<<20 {
		t.Errorf("held %d bytes of activations", device.peakActivations)
	}

	for _, o := range []verify.Options{
		{MaxMemory: 53 << 20, Tokens: 256},
		{MaxMemory: 1 << 20, Checks: []verify.Check{verify.CheckTensors}},
	} {
		_, err = verify.Run(t.Context(), a, a, o)
		must.Fail(t, err, "is too little to verify this checkpoint; it needs")
	}
}

func (d *metered) Attend(dst kernels.Heads, a kernels.Attention) {
	d.attended += dst.Rows * a.Length
	d.longest = max(d.longest, a.Length)
	d.Device.Attend(dst, a)
}

func TestWorkGrowsLinearly(t *testing.T) {
	measure := func(changes keys, tokens int) *metered {
		changes["num_hidden_layers"], changes["moe_intermediate_size"] = 1, 8
		a, device := open(t, synth(t, editedConfig(t, "hf/qwen3_moe", changes), 0, 1), ""), &metered{Device: cpu.New(0)}
		last := a.Model.Spec.Layers[0].MoE.Experts - 1
		faulty := withLayer(a, 0, func(l *verify.Layer) { e := shares(l, last/2)[0]; e.Up = swapped(e.Up, 0, 2) })
		wantText(t, run(t, a, faulty, verify.Options{Device: on(device), Tokens: tokens}), false, fmt.Sprint("layer 0 moe expert ", last/2, ","))
		return device
	}
	few, many := measure(keys{"num_local_experts": 256}, 16), measure(keys{"num_local_experts": 2048}, 16)
	if many.peakActivations > 8*few.peakActivations {
		t.Errorf("8 times the experts take %d bytes, after %d", many.peakActivations, few.peakActivations)
	}
	if short, long := measure(keys{}, 256), measure(keys{}, 1021); long.attended > 4*short.attended {
		t.Errorf("4 times the tokens attend to %d positions, after %d", long.attended, short.attended)
	}
	if windowed := measure(keys{"use_sliding_window": true, "sliding_window": 300}, 400); windowed.longest != 400 {
		t.Errorf("sequences of %d cannot show a window of 300", windowed.longest)
	}
}
