package verify_test

import (
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// fillMeter counts the bytes that reach a device as they are stored, and those that the host made.
type fillMeter struct {
	*cpu.Device
	stored, made atomic.Int64
}

func (d *fillMeter) Fill(w kernels.Weights, first, rows int, read func([]byte) error) error {
	if w.DType == tensor.U8 {
		d.stored.Add(int64(rows))
	} else {
		d.made.Add(int64(rows * w.In * w.DType.Size()))
	}
	return d.Device.Fill(w, first, rows, read)
}

// storedBytes allows each tensor the gap that aligns it on the device.
func storedBytes(s *verify.Subject) (total int64) {
	const gap = 15
	for _, value := range slices.AppendSeq(slices.Collect(maps.Values(s.Model.Values)), maps.Values(s.Model.Padding)) {
		for _, view := range shard.Views(value) {
			total += view.Size() + gap
		}
		for _, replica := range shard.Replicas(value) {
			total += replica.Copy.Size() + gap
		}
	}
	return total
}

func wantSingleRead(t *testing.T, a, b *verify.Subject, o verify.Options) {
	t.Helper()
	device, passing, left := &fillMeter{Device: cpu.New(1)}, false, int64(0)
	o.Device, o.Tokens = on(device), 4
	o.Progress = func(check verify.Check, _, total int64) {
		if passing = passing || check != verify.CheckTensors; passing && check == verify.CheckTensors {
			left = total
		}
	}
	wantOK(t, run(t, a, b, o))
	// The host compares the few tables that are not multiplied by, such as a hash router's.
	if all, sent := storedBytes(a)+storedBytes(b), device.stored.Load(); device.made.Load() > 0 || sent+left > all || sent < all/2 || left > all/20 {
		t.Errorf("of %d bytes, %d went up as stored; the host made %d, and compared %d after the pass", all, sent, device.made.Load(), left)
	}
}

func TestEachStoredMatrixIsReadOnce(t *testing.T) {
	t.Parallel()
	for _, pattern := range []string{"megatron/*", "nanotron/*-tp*", "mindspeed/*", "linear/megatron/*", "sparse/megatron/*-torch-*"} {
		for _, name := range fixtures.Glob(t, pattern) {
			twin := twinOf(name)
			if twin == "" {
				continue
			}
			if topic, _, ok := strings.Cut(name, "/megatron/"); ok {
				twin = topic + "/" + twin
			}
			t.Run(name, func(t *testing.T) {
				b := open(t, fixtures.Path(t, name), fixtures.Path(t, twin))
				wantSingleRead(t, b, open(t, convert(t, b.Name, moeckpt.ConvertOptions{To: "hf-fused", OpenOptions: moeckpt.OpenOptions{Config: fixtures.Path(t, twin)}}), ""), verify.Options{})
			})
		}
	}
	for _, name := range append(fixtures.Glob(t, "quantised/*.sha256"), "hf/gpt_oss-mxfp4", "hf/deepseek_v3-fp8") {
		name = strings.TrimSuffix(name, ".sha256")
		t.Run(name, func(t *testing.T) {
			decoded := to("hf", layouts.Grid{})
			decoded.DType = tensor.BF16
			wantSingleRead(t, fixture(t, name), converted(t, name, decoded), verify.Options{})
		})
	}
	t.Run("legacy-grouped", func(t *testing.T) {
		legacy := to("megatron", layouts.Grid{TP: 2, EP: 2})
		legacy.Dialect.Experts = "legacy-grouped"
		wantSingleRead(t, fixture(t, "hf/qwen3_moe"), converted(t, "hf/qwen3_moe", legacy), verify.Options{})
	})
	t.Run("rounded", func(t *testing.T) {
		wantSingleRead(t, fixture(t, "quantised/qwen3_moe"), fixture(t, "quantised/qwen3_moe-ct-nvfp4"), verify.Options{Quantized: true})
	})
}
