package blocks

import (
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
)

// Megatron-Bridge's provider for EXAONE makes the MTP layers dense, and gives them RoPE only with a window.
// It lists the type and the window of each layer, and of each MTP layer.

const exaoneKey, slidingType, fullType = "mtp_layer_types", "sliding_attention", "full_attention"

func init() { args.Map(exaoneKey + " mtp_sliding_windows") }

// NeedsExaoneProvider reports whether the MTP layers are dense after a last layer with experts, as in no other provider but MiMo's.
func (arch *Architecture) NeedsExaoneProvider() bool {
	return len(arch.MTP) > 0 && arch.MTP[0].MoE.Experts == 0 && arch.Layers[len(arch.Layers)-1].MoE.Experts > 0 && !arch.IsMiMo() && !IsHybrid(arch.Spec)
}

// readExaone rebuilds the MTP layers, and refuses layers that the lists make differ from what the other args say.
func (a *Reader) readExaone(spec *model.Spec) {
	if !a.Knows(exaoneKey) {
		return
	}
	if limits, _ := pickle.AsSlice(a.Values["swiglu_limits"]); slices.ContainsFunc(limits, func(limit any) bool { return limit != 0.0 && limit != 0 }) {
		a.Reject("swiglu_limits", "None or zeros; moeckpt cannot convert a clamp in some layers")
	}
	all, types := Summarise(spec, a.Framework).Attention, a.Values[exaoneKey]
	listed, _ := pickle.AsSlice(types)
	for n := range spec.MTP {
		layer := &spec.MTP[n]
		layer.Attention, layer.Dense, layer.MoE = all, a.Need("ffn_hidden_size", args.MaxSize), model.MoE{}
		if n >= len(listed) || listed[n] != slidingType && listed[n] != fullType {
			a.Reject(exaoneKey, slidingType+" or "+fullType+" for each MTP layer")
		} else if listed[n] == fullType {
			layer.Attention.Window, layer.Attention.Rope = 0, model.Rope{}
		}
	}
	for key, layers := range map[string][]model.Layer{"sliding_windows": spec.Layers, "mtp_sliding_windows": spec.MTP} {
		if windows, _ := pickle.AsInts(a.Values[key]); a.On(key) && len(layers) > 0 && !slices.Equal(windows, windowsOf(layers)) {
			a.Reject(key, "the one window of window_size, in the layers that have it")
		}
	}
	// Left in, the lists would be warned of as unknown, and handed on to runs whose layers they no longer describe.
	for _, key := range []string{"layer_types", "sliding_windows", "swiglu_limits"} {
		delete(a.Values, key)
	}
}

func windowsOf(layers []model.Layer) []int {
	windows := make([]int, len(layers))
	for i := range layers {
		windows[i] = layers[i].Attention.Window
	}
	return windows
}

func (arch *Architecture) describeExaone(s *args.Settings) {
	if !arch.NeedsExaoneProvider() {
		return
	}
	types := &pickle.List{}
	for _, window := range windowsOf(arch.MTP) {
		types.Items = append(types.Items, cond.Pick(window > 0, slidingType, fullType))
	}
	s.Record(exaoneKey, types)
	s.Record("mtp_sliding_windows", windowsOf(arch.MTP))
}
