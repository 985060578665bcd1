package megatron

// This file reads stored tensors as Megatron's modules do in their forward pass. It repeats names
// and arithmetic from place.go and grid.go on purpose: it is the witness against them.

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// A module is a part of one rank's model.
type module struct {
	state  stateDict
	prefix string
	// index selects from the leading axes of a global tensor: the layer, then the expert.
	index []int
}

func (m module) child(name string) module {
	m.prefix += name + "."
	return m
}

// get returns the first of the named tensors that is stored.
func (m module) get(names ...string) verify.Weight {
	for _, name := range names {
		if stored := m.state[m.prefix+name]; stored != nil {
			w := verify.FromValue(stored)
			for _, i := range m.index {
				w = w.Select(0, i)
			}
			return w
		}
	}
	return verify.Weight{}
}

// torchRanks is a torch checkpoint: stages[p][r] is rank r of pipeline stage p.
type torchRanks struct {
	spec                *model.Spec
	mindSpeed, extendEP bool
	tp, ep, etp         int
	stages              [][]*savedRank
}

// models returns the model chunk v of each rank of a stage. The first tp of them are one tensor group.
func (t *torchRanks) models(stage, v int) []module {
	modules := make([]module, len(t.stages[stage]))
	for r, saved := range t.stages[stage] {
		modules[r] = module{state: saved.chunks[v]}
	}
	return modules
}

func (t *torchRanks) Outer() (verify.Outer, error) {
	var normed, last []module
	for v := range t.stages[0][0].chunks {
		for stage := range t.stages {
			if last = t.models(stage, v)[:t.tp]; normed == nil || !finalNorm(last[0]).Absent() {
				normed = last
			}
		}
	}
	return outer(t.models(0, 0)[:t.tp], normed, last), nil
}

func finalNorm(m module) verify.Weight {
	return m.get("decoder.final_layernorm.weight", "final_layernorm.weight")
}

func outer(first, normed, last []module) verify.Outer {
	o := verify.Outer{Norm: finalNorm(normed[0])}
	for r := range first {
		o.Embedding = append(o.Embedding, first[r].get("embedding.word_embeddings.weight"))
		o.Head = append(o.Head, last[r].get("output_layer.weight", "embedding.word_embeddings.weight"))
	}
	return o
}

// Layer follows a token, which passes through every stage once for each virtual stage.
func (t *torchRanks) Layer(i int) (verify.Layer, error) {
	local := i
	for v := range t.stages[0][0].chunks {
		for stage := range t.stages {
			ranks := t.models(stage, v)
			if held := ranks[0].state.countLayers(); local >= held {
				local -= held
				continue
			}
			for r := range ranks {
				ranks[r].prefix = fmt.Sprintf("decoder.layers.%d.", local)
			}
			spec := &t.spec.Layers[i]
			layer := denseParts(spec, ranks[:t.tp])
			if spec.MoE.Experts > 0 {
				t.addExperts(&layer.MoE, &spec.MoE, ranks)
			}
			return layer, nil
		}
	}
	return verify.Layer{}, fmt.Errorf("no pipeline stage holds layer %d", i)
}

// addExperts takes one expert group: consecutive ranks share experts, etp at a time.
func (t *torchRanks) addExperts(block *verify.MoE, spec *model.MoE, ranks []module) {
	sharing, groups := t.etp, t.ep
	if t.extendEP {
		sharing, groups = 1, t.ep*t.etp
	}
	local, zeros := spec.Experts/groups, spec.ZeroExperts/t.ep
	for r, m := range ranks[:t.etp*t.ep] {
		held := verify.ExpertRank{First: r / sharing * local}
		if r%t.etp == 0 {
			held.FirstZero, held.Zeros = spec.Experts+r/t.etp*zeros, zeros
		}
		for j := range local {
			expert := localExpert(m.child("mlp.experts"), j, local, t.spec.Hidden, spec.Activation.Gated())
			if r%sharing > 0 {
				expert.DownBias = verify.Weight{}
			}
			held.Experts = append(held.Experts, expert)
		}
		block.Ranks = append(block.Ranks, held)
	}
	if t.mindSpeed && spec.ZeroExperts > 0 {
		block.Shared, block.SharedScale = nil, verify.Weight{} // its zero-expert layer never calls them
	}
}

// localExpert returns expert j of the count that a rank holds, in whichever form they are stored.
func localExpert(experts module, j, count, hidden int, gated bool) verify.MLP {
	if !experts.get("weight1").Absent() {
		fc1 := experts.viewed("weight1", count, hidden, -1).Select(0, j).Transpose()
		fc2 := experts.viewed("weight2", count, -1, hidden).Select(0, j).Transpose()
		return gatedHalves(verify.MLP{Up: fc1, Down: fc2}, gated)
	}
	if !experts.get("linear_fc1.weight0").Absent() {
		return mlp(experts, fmt.Sprint(j), gated)
	}
	return mlp(experts.child(fmt.Sprint("local_experts.", j)), "", gated)
}

// viewed is torch's Tensor.view, in which -1 stands for the size that is left.
func (m module) viewed(name string, shape ...int) verify.Weight {
	view := m.state[m.prefix+name].Chunks()[0].View
	for axis := range shape {
		if shape[axis] == -1 {
			shape[axis] = view.Shape.Elements() / -tensor.Shape(shape).Elements()
		}
	}
	view, err := view.Reshape(shape)
	if err != nil {
		return verify.Invalid(err)
	}
	return verify.FromView(view)
}

func mlp(m module, suffix string, gated bool) verify.MLP {
	return gatedHalves(verify.MLP{
		Up: m.get("linear_fc1.weight" + suffix), UpBias: m.get("linear_fc1.bias" + suffix),
		Down: m.get("linear_fc2.weight" + suffix), DownBias: m.get("linear_fc2.bias" + suffix),
	}, gated)
}

// gatedHalves chunks the output of a rank's fc1 in two, and gates the second half by the first.
func gatedHalves(m verify.MLP, gated bool) verify.MLP {
	if gated {
		m.Gate, m.Up = m.Up.Chunk(0, 0, 2), m.Up.Chunk(0, 1, 2)
		m.GateBias, m.UpBias = m.UpBias.Chunk(0, 0, 2), m.UpBias.Chunk(0, 1, 2)
	}
	return m
}

// denseParts returns all of a layer but its routed experts, from the ranks of one tensor group.
func denseParts(spec *model.Layer, ranks []module) verify.Layer {
	var layer verify.Layer
	if spec.Double {
		layer.Sublayers = []verify.Sublayer{sublayer(spec, ranks, "_0", "mlps_0"), sublayer(spec, ranks, "_1", "mlps_1")}
	} else {
		layer.Sublayers = []verify.Sublayer{sublayer(spec, ranks, "", "mlp")}
	}
	router := ranks[0].child("mlp.router")
	layer.MoE = verify.MoE{
		Router: router.get("weight"), RouterBias: router.get("bias"), SelectionBias: router.get("expert_bias"),
		SharedScale: ranks[0].get("mlp.shared_experts.gate_weight"),
	}
	for _, m := range ranks {
		if shared := mlp(m.child("mlp.shared_experts"), "", true); !shared.Down.Absent() {
			layer.MoE.Shared = append(layer.MoE.Shared, shared)
		}
	}
	return layer
}

func sublayer(spec *model.Layer, ranks []module, suffix, dense string) verify.Sublayer {
	s := verify.Sublayer{MLPNorm: ranks[0].get("pre_mlp_layernorm"+suffix+".weight", dense+".linear_fc1.layer_norm_weight")}
	group := make([]module, len(ranks))
	for r, m := range ranks {
		group[r] = m.child("self_attention" + suffix)
	}
	for r, m := range ranks {
		var a verify.Attention
		if spec.Attention.IsLatent() {
			a = latentAttention(&spec.Attention, group, r)
		} else {
			a = groupedAttention(&spec.Attention, group, r)
		}
		a.Norm = m.get("input_layernorm"+suffix+".weight", "self_attention"+suffix+".linear_qkv.layer_norm_weight")
		a.Output, a.Sinks = group[r].get("linear_proj.weight"), group[r].get("core_attention.softmax_offset")
		if r == 0 {
			a.OutputBias = group[r].get("linear_proj.bias")
		}
		s.Attention = append(s.Attention, a)
		if spec.Dense > 0 {
			s.Dense = append(s.Dense, mlp(m.child(dense), "", true))
		}
	}
	return s
}

// gathered is the output of a column-parallel layer after an all-gather.
func gathered(group []module, name string) verify.Weight {
	parts := make([]verify.Weight, len(group))
	for r, m := range group {
		parts[r] = m.get(name)
	}
	return verify.Join(0, parts...)
}

func groupedAttention(spec *model.Attention, group []module, r int) verify.Attention {
	a := verify.Attention{QueryNorm: group[r].get("q_layernorm.weight"), KeyNorm: group[r].get("k_layernorm.weight")}
	a.Query, a.Key, a.Value = splitQKV(spec, group, r, "linear_qkv.weight")
	a.QueryBias, a.KeyBias, a.ValueBias = splitQKV(spec, group, r, "linear_qkv.bias")
	if spec.QKNorm == model.QKNormAllHeads {
		keyParts := min(len(group), spec.KVHeads)
		a.QueryNorm, a.KeyNorm = a.QueryNorm.Chunk(0, r, len(group)), a.KeyNorm.Chunk(0, r*keyParts/len(group), keyParts)
	}
	return a
}

// splitQKV views a rank's output as query groups, each of queries, one key and one value. Ranks that
// share a group gather it first, and then take their part of its queries.
func splitQKV(spec *model.Attention, group []module, r int, name string) (query, key, value verify.Weight) {
	mixed, groups, sharing := group[r].get(name), spec.KVHeads/len(group), 1
	if len(group) > spec.KVHeads {
		groups, sharing = 1, len(group)/spec.KVHeads
		mixed = gathered(group, name).Chunk(0, r/sharing, spec.KVHeads)
	}
	var queries, keys, values []verify.Weight
	width := spec.Heads / spec.KVHeads * spec.HeadDim
	for g := range groups {
		rows := mixed.Chunk(0, g, groups)
		queries = append(queries, rows.Narrow(0, 0, width).Chunk(0, r%sharing, sharing))
		keys = append(keys, rows.Narrow(0, width, spec.HeadDim))
		values = append(values, rows.Narrow(0, width+spec.HeadDim, spec.HeadDim))
	}
	return verify.Join(0, queries...), verify.Join(0, keys...), verify.Join(0, values...)
}

func latentAttention(spec *model.Attention, group []module, r int) verify.Attention {
	m := group[r]
	a := verify.Attention{
		Query: m.get("linear_q_up_proj.weight", "linear_q_proj.weight"), KVUp: m.get("linear_kv_up_proj.weight"),
		QueryLatentNorm: m.get("linear_q_up_proj.layer_norm_weight", "q_layernorm.weight"),
		KVLatentNorm:    m.get("linear_kv_up_proj.layer_norm_weight", "kv_layernorm.weight"),
	}
	queryRows, kvRows := spec.Latent.QRank, spec.Latent.KVRank+spec.Rope.Dim
	if both := m.get("linear_qkv.weight"); !both.Absent() {
		a.QueryDown, a.KVDown = both.Narrow(0, 0, queryRows), both.Narrow(0, queryRows, kvRows)
		return a
	}
	// Megatron gathers a latent that comes out too short.
	latent := func(name string, rows int) verify.Weight {
		if own := m.get(name); own.Len(0) == rows {
			return own
		}
		return gathered(group, name)
	}
	a.QueryDown, a.KVDown = latent("linear_q_down_proj.weight", queryRows), latent("linear_kv_down_proj.weight", kvRows)
	return a
}

// distRanks is a torch_dist checkpoint as a single rank loads it.
type distRanks struct {
	spec  *model.Spec
	state stateDict
}

func (d *distRanks) Outer() (verify.Outer, error) {
	only := []module{{state: d.state}}
	return outer(only, only, only), nil
}

func (d *distRanks) Layer(i int) (verify.Layer, error) {
	m := module{state: d.state, prefix: fmt.Sprintf("decoder.layers.%d.", i)}
	if !d.state.hasPrefix(m.prefix) {
		m.prefix, m.index = "decoder.layers.", []int{i}
	}
	spec := &d.spec.Layers[i]
	layer := denseParts(spec, []module{m})
	if spec.MoE.Experts == 0 {
		return layer, nil
	}
	var held verify.ExpertRank
	for e := range spec.MoE.Experts {
		expert := m.child("mlp.experts.experts")
		expert.index = append(slices.Clone(m.index), e)
		held.Experts = append(held.Experts, mlp(expert, "", spec.MoE.Activation.Gated()))
	}
	layer.MoE.Ranks = []verify.ExpertRank{held}
	return layer, nil
}
