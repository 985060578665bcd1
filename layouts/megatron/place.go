package megatron

import (
	"fmt"
	"strconv"

	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A share is one of several equal parts.
type share struct{ index, of int }

var whole = share{0, 1}

func (s share) rows(e shard.Expr) shard.Expr    { return shard.Split(e, 0, s.index, s.of) }
func (s share) columns(e shard.Expr) shard.Expr { return shard.Split(e, 1, s.index, s.of) }

// A site is one state dict: a pipeline chunk on one rank, or the whole of a torch_dist checkpoint.
type site struct {
	spec *model.Spec
	dialect
	chunk
	// The site holds a share of the dense tensors, and a share of the width of a share of the experts.
	dense, experts, width share
	// vocabRows counts the embedding's rows on all ranks, padding included.
	vocabRows int
	// fill holds the padding rows when writing.
	fill padding.Fill
	// layerAxis stacks the layers instead of numbering them.
	layerAxis bool
	// stored is what the site was found to hold. It is nil when writing.
	stored stateDict
}

// place says where everything sits.
func place(s site) []shard.Placement {
	p := &placer{site: s}
	if s.embedding || s.mtp && len(s.spec.MTP) > 0 || s.mtp && p.found(embeddingName) {
		p.add(embeddingName, p.vocabulary(model.Embedding))
	}
	if s.layerAxis {
		p.stackedLayers()
	} else {
		for n := range s.layers {
			p.layer("decoder.layers."+strconv.Itoa(n)+".", s.firstLayer+n)
		}
	}
	if s.mtp {
		for n := range s.spec.MTP {
			p.mtpLayer(n)
		}
	}
	p.prefix, p.at = "", model.Param{}
	if s.finalNorm {
		p.replicate(pick(s.kind == kindMindSpeed && (len(s.spec.MTP) > 0 && !p.found(finalNormName) || p.found("final_layernorm.weight")), "final_layernorm.weight", finalNormName), model.FinalNorm)
	}
	if s.head {
		p.outputLayer()
	}
	return p.placed
}

type placer struct {
	site
	placed []shard.Placement
	// prefix and at say which layer is being placed.
	prefix string
	at     model.Param
}

func (p *placer) param(role model.Role) shard.Expr {
	at := p.at
	at.Role = role
	return p.spec.Expr(at)
}

func (p *placer) has(role model.Role) bool {
	at := p.at
	at.Role = role
	return p.spec.Has(at)
}

func (p *placer) add(name string, e shard.Expr) {
	p.placed = append(p.placed, shard.Placement{Name: p.prefix + name, Expr: e})
}

// replicate places the whole of a parameter, if the architecture has it.
func (p *placer) replicate(name string, role model.Role) {
	if p.has(role) {
		p.add(name, p.param(role))
	}
}

func (p *placer) found(name string) bool { return p.stored[p.prefix+name] != nil }

// norm places a norm that is either a module of its own or fused into the linear layer after it.
// The layer spec decides, so reading takes whichever is there.
func (p *placer) norm(role model.Role, module, linear string, fuse bool) {
	apart, fused := module+".weight", linear+".layer_norm_weight"
	asApart, asFused := !fuse, fuse
	switch {
	case p.found(apart) || p.found(fused):
		asApart, asFused = p.found(apart), p.found(fused)
	case p.kind == kindDist && !p.spec.Layer(p.at.Layer).Attention.IsLatent():
		// In torch_dist the local spec looks for every norm under its fused name, and TE for its own.
		asApart, asFused = role == model.MLPNorm && !p.has(model.DenseUp), true
	}
	if asApart {
		p.replicate(apart, role)
	}
	if asFused {
		p.replicate(fused, role)
	}
}

// vocabulary gives each rank the same number of rows, but for the last where they do not divide.
func (p *placer) vocabulary(role model.Role) shard.Expr {
	rows := ceilDiv(p.vocabRows, p.dense.of)
	start := p.dense.index * rows
	padded := p.fill.Expr(p.spec, role, p.vocabRows)
	if p.stored != nil {
		padded = padding.Stored(p.spec, role, p.vocabRows)
	}
	return shard.Slice(padded, 0, start, min(rows, p.vocabRows-start))
}

func (p *placer) outputLayer() {
	switch {
	case !p.spec.Tied:
		p.add(headName, p.vocabulary(model.Head))
	case !p.embedding || p.found(headName): // a last stage that is not also the first has a copy
		p.add(headName, p.vocabulary(model.Embedding))
	}
}

func (p *placer) stackedLayers() {
	var byTensor [][]shard.Expr
	var first []shard.Placement
	for n := range p.layers {
		one := placer{site: p.site}
		one.layer("decoder.layers.", p.firstLayer+n)
		if n == 0 {
			first, byTensor = one.placed, make([][]shard.Expr, len(one.placed))
		}
		for i, placement := range one.placed {
			byTensor[i] = append(byTensor[i], placement.Expr)
		}
	}
	for i, placement := range first {
		placement.Expr = shard.Stack(byTensor[i]...)
		p.placed = append(p.placed, placement)
	}
}

func (p *placer) mtpLayer(n int) {
	layer := len(p.spec.Layers) + n
	p.prefix, p.at = fmt.Sprintf("mtp.layers.%d.", n), model.Param{Layer: layer}
	p.replicate("enorm.weight", model.MTPEmbeddingNorm)
	p.replicate("hnorm.weight", model.MTPHiddenNorm)
	p.add("eh_proj.weight", p.dense.rows(p.param(model.MTPProjection)))
	inner := p.prefix + p.mtpModule + "."
	if p.kind == kindMindSpeed {
		p.prefix = "mtp."
		p.replicate(fmt.Sprintf("final_layernorms.%d.weight", n), model.MTPFinalNorm)
	} else {
		p.replicate("final_layernorm.weight", model.MTPFinalNorm)
	}
	p.layer(inner, layer)
}

func (p *placer) layer(prefix string, number int) {
	layer := p.spec.Layer(number)
	p.prefix = prefix
	for sublayer := range layer.Sublayers() {
		p.at = model.Param{Layer: number, Sublayer: sublayer}
		suffix, mlp := "", "mlp"
		if layer.Double {
			suffix = "_" + strconv.Itoa(sublayer)
			mlp = "mlps" + suffix
		}
		p.attention(&layer.Attention, suffix)
		p.norm(model.MLPNorm, "pre_mlp_layernorm"+suffix, mlp+".linear_fc1", p.te && layer.Dense > 0 && !layer.Double)
		if layer.Dense > 0 {
			p.mlp(mlp, model.DenseGate, model.DenseUp, model.DenseDown)
		}
	}
	if layer.MoE.Experts > 0 {
		p.at = model.Param{Layer: number}
		p.moe(&layer.MoE)
	}
}

func (p *placer) attention(a *model.Attention, suffix string) {
	module := "self_attention" + suffix + "."
	p.norm(model.AttentionNorm, "input_layernorm"+suffix, module+"linear_qkv", p.te && (!a.IsLatent() || p.kind == kindMindSpeed && suffix == ""))
	if a.IsLatent() {
		p.latentAttention(a, module)
	} else {
		p.add(module+"linear_qkv.weight", p.qkv(a, model.Query, model.Key, model.Value))
		if a.QKVBias {
			p.add(module+"linear_qkv.bias", p.qkv(a, model.QueryBias, model.KeyBias, model.ValueBias))
		}
		p.replicate(module+"q_layernorm.weight", model.QueryNorm)
		p.replicate(module+"k_layernorm.weight", model.KeyNorm)
	}
	if a.Sinks {
		p.add(module+"core_attention.softmax_offset", p.dense.rows(p.param(model.Sinks)))
	}
	p.add(module+"linear_proj.weight", p.dense.columns(p.param(model.Output)))
	p.replicate(module+"linear_proj.bias", model.OutputBias)
}

// qkv lists for each key head its query heads, its key and its value. The ranks cut that list
// evenly, even inside a group.
func (p *placer) qkv(a *model.Attention, roles ...model.Role) shard.Expr {
	parts := make([]shard.Expr, a.KVHeads*len(roles))
	for i, role := range roles {
		matrix := p.param(role)
		for group := range a.KVHeads {
			parts[group*len(roles)+i] = share{group, a.KVHeads}.rows(matrix)
		}
	}
	return p.dense.rows(shard.Concat(0, parts...))
}

func (p *placer) latentAttention(a *model.Attention, module string) {
	if p.kind == kindMindSpeed {
		p.add(module+"linear_qkv.weight", shard.Concat(0, p.param(model.QueryDown), p.param(model.KVDown)))
	} else {
		p.downProjection(module+"linear_q_down_proj.weight", model.QueryDown)
		p.downProjection(module+"linear_kv_down_proj.weight", model.KVDown)
	}
	query, fuse := "linear_q_proj", p.te && p.kind != kindMindSpeed
	if a.Latent.QRank > 0 {
		query = "linear_q_up_proj"
		p.norm(model.QueryLatentNorm, module+"q_layernorm", module+query, fuse)
	}
	p.add(module+query+".weight", p.dense.rows(p.param(model.Query)))
	p.norm(model.KVLatentNorm, module+"kv_layernorm", module+"linear_kv_up_proj", fuse)
	p.add(module+"linear_kv_up_proj.weight", p.dense.rows(p.param(model.KVUp)))
}

// downProjection is whole on every rank under TE, and split in the local spec and in release 0.13.
func (p *placer) downProjection(name string, role model.Role) {
	if !p.has(role) {
		return
	}
	e, split := p.param(role), !p.te
	if p.found(name) {
		split = !p.stored[p.prefix+name].Shape().Equal(e.Shape())
	}
	if split {
		e = p.dense.rows(e)
	}
	p.add(name, e)
}

func (p *placer) mlp(module string, gate, up, down model.Role) {
	p.add(module+".linear_fc1.weight", p.fc1(p.dense, gate, up))
	p.add(module+".linear_fc2.weight", p.dense.columns(p.param(down)))
}

// fc1 holds a rank's own gate rows and then its own up rows.
func (p *placer) fc1(s share, gate, up model.Role) shard.Expr {
	if !p.has(gate) {
		return s.rows(p.param(up))
	}
	return shard.Concat(0, s.rows(p.param(gate)), s.rows(p.param(up)))
}

func (p *placer) moe(m *model.MoE) {
	p.replicate("mlp.router.weight", model.RouterWeight)
	p.replicate("mlp.router.bias", model.RouterBias)
	if m.Router.SelectionBias {
		p.replicate("mlp.router.expert_bias", model.SelectionBias)
		p.placed[len(p.placed)-1].DType = tensor.F32
	}
	if m.Shared > 0 {
		p.mlp("mlp.shared_experts", model.SharedGate, model.SharedUp, model.SharedDown)
		p.replicate("mlp.shared_experts.gate_weight", model.SharedScale)
	}

	var fc1, fc2, bias1, bias2 []shard.Expr
	count := m.Experts / p.experts.of
	for local := range count {
		p.at.Expert = p.experts.index*count + local
		fc1 = append(fc1, p.fc1(p.width, model.Gate, model.Up))
		fc2 = append(fc2, p.width.columns(p.param(model.Down)))
		if m.Bias {
			bias1 = append(bias1, p.fc1(p.width, model.GateBias, model.UpBias))
			bias2 = append(bias2, p.param(model.DownBias))
		}
	}
	if p.form == legacyGrouped && p.kind != kindDist {
		// The declared shapes are not those of the memory, which is [experts, in, out].
		hidden, first, second := p.spec.Hidden, shard.Transpose(shard.Stack(fc1...)), shard.Transpose(shard.Stack(fc2...))
		p.add("mlp.experts.weight1", shard.Reshape(first, tensor.Shape{hidden, first.Shape().Elements() / hidden}))
		p.add("mlp.experts.weight2", shard.Reshape(second, tensor.Shape{second.Shape().Elements() / hidden, hidden}))
	} else {
		p.routed("linear_fc1.weight", fc1)
		p.routed("linear_fc2.weight", fc2)
	}
	p.routed("linear_fc1.bias", bias1)
	p.routed("linear_fc2.bias", bias2)
}

// routed places one tensor of each local expert.
func (p *placer) routed(name string, experts []shard.Expr) {
	if p.kind == kindDist && len(experts) > 0 {
		p.add(distExperts+name, shard.Stack(experts...))
		return
	}
	for local, e := range experts {
		if p.form == teGrouped {
			p.add("mlp.experts."+name+strconv.Itoa(local), e)
		} else {
			p.add("mlp.experts.local_experts."+strconv.Itoa(local)+"."+name, e)
		}
	}
}

// distExperts begins the names of the tensors that have an axis of experts.
const distExperts = "mlp.experts.experts."

func ceilDiv(a, b int) int { return (a + b - 1) / b }
