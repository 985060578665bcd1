package blocks

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// A Share is one of several equal parts.
type Share struct{ Index, Of int }

func (s Share) rows(e shard.Expr) shard.Expr    { return shard.Split(e, 0, s.Index, s.Of) }
func (s Share) columns(e shard.Expr) shard.Expr { return shard.Split(e, 1, s.Index, s.Of) }

// A Site is one state dict: a pipeline chunk on one rank, or the whole of a torch_dist checkpoint.
type Site struct {
	Spec      *model.Spec
	Framework *Framework
	Dialect
	grid.Chunk
	// Dense is its part of the tensor-parallel weights, Experts its part of the experts, and Width its part of each of those.
	Dense, Experts, Width Share
	// VocabRows counts the embedding's rows on all ranks, padding included. Fill has the padding when writing.
	VocabRows int
	Fill      padding.Fill
	// LayerAxis stacks the layers instead of numbering them.
	LayerAxis bool
	// Stored is what the site was found to hold. It is nil when writing.
	Stored disk.State
}

// On returns the site of a chunk as one rank of a grid holds it.
func (s Site) On(g grid.Grid, r grid.Rank, chunk grid.Chunk) Site {
	s.Chunk, s.Dense, s.Experts, s.Width = chunk, Share{r.TP, g.TP}, Share{r.EP, g.EP}, Share{r.ETP, g.ETP}
	if s.ExtendEP {
		s.Experts, s.Width = Share{r.EP*g.TP + r.TP, g.EP * g.TP}, Share{0, 1}
	}
	return s
}

// Place says where everything sits. A rank's tensors come in the order in which its modules register
// them, which is all that identifies them in the optimizer's flat buffers.
func Place(s Site) []shard.Placement {
	p, hasMTP := &placer{Site: s}, len(s.Spec.MTP) > 0
	if s.Embedding || s.MTP && (hasMTP || p.found(disk.EmbeddingName)) { // MTP's stage has a copy
		p.add(disk.EmbeddingName, p.vocabulary(model.Embedding))
	}
	if s.FinalNorm {
		p.collapse("decoder.", model.Collapse())
	}
	if s.LayerAxis {
		p.stackedLayers()
	} else {
		for n := range s.Layers {
			p.layer("decoder.layers."+strconv.Itoa(n)+".", s.FirstLayer+n)
		}
	}
	p.prefix, p.at = "", model.Param{}
	switch withMTP, hybrid := s.Framework.FinalNormWithMTP, IsHybrid(s.Spec); {
	case hybrid && s.Head:
		p.replicate(disk.HybridFinalNormName, model.FinalNorm)
	case !hybrid && s.FinalNorm:
		p.replicate(cond.Pick(p.found(withMTP) || hasMTP && !p.found(disk.FinalNormName), withMTP, disk.FinalNormName), model.FinalNorm)
	}
	if s.MTP {
		for n := range s.Spec.MTP {
			p.mtpLayer(n)
		}
	}
	p.prefix, p.at = "", model.Param{}
	if s.Head {
		p.outputLayer()
	}
	return p.placed
}

type placer struct {
	Site
	placed []shard.Placement
	// prefix and at say which layer is being placed.
	prefix string
	at     model.Param
}

func (p *placer) param(role model.Role) shard.Expr {
	at := p.at
	at.Role = role
	return p.Spec.Expr(at)
}

func (p *placer) has(role model.Role) bool {
	at := p.at
	at.Role = role
	return p.Spec.Has(at)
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

func (p *placer) found(name string) bool { return p.Stored[p.prefix+name] != nil }

// norm places a norm that is either a module of its own or fused into the linear layer after it.
// The layer spec decides, so reading takes whichever is there.
func (p *placer) norm(role model.Role, module, linear string, fuse bool) {
	apart, fused := module+".weight", linear+".layer_norm_weight"
	asApart, asFused := !fuse, fuse
	switch {
	case p.found(apart) || p.found(fused):
		asApart, asFused = p.found(apart), p.found(fused)
	case p.Dist && !p.settings().Attention.IsLatent() && !p.settings().Attention.IsCompressed():
		// In torch_dist the local spec looks for every norm under its fused name. It cannot build latent attention.
		asFused = true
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
	rows := arith.CeilDiv(p.VocabRows, p.Dense.Of)
	start := p.Dense.Index * rows
	padded := p.Fill.Expr(p.Spec, role, p.VocabRows)
	if p.Stored != nil {
		padded = padding.Stored(p.Spec, role, p.VocabRows)
	}
	return shard.Slice(padded, 0, start, min(rows, p.VocabRows-start))
}

func (p *placer) outputLayer() {
	switch {
	case !p.Spec.Tied:
		p.add(disk.HeadName, p.vocabulary(model.Head))
	case !p.Embedding || p.found(disk.HeadName): // a last stage that is not also the first has a copy
		p.add(disk.HeadName, p.vocabulary(model.Embedding))
	}
}

// stackedLayers stacks each tensor over the layers that have one of its name.
func (p *placer) stackedLayers() {
	byName, first := map[string][]shard.Expr{}, len(p.placed)
	for n := range p.Layers {
		one := placer{Site: p.Site}
		one.layer("decoder.layers.", p.FirstLayer+n)
		for _, placement := range one.placed {
			if byName[placement.Name] == nil {
				p.placed = append(p.placed, placement)
			}
			byName[placement.Name] = append(byName[placement.Name], placement.Expr)
		}
	}
	for i := first; i < len(p.placed); i++ {
		p.placed[i].Expr = shard.Stack(byName[p.placed[i].Name]...)
	}
}

func (p *placer) mtpLayer(n int) {
	layer := len(p.Spec.Layers) + n
	p.prefix, p.at = fmt.Sprintf("mtp.layers.%d.", n), model.Param{Layer: layer}
	p.collapse("", model.MTPCollapse())
	p.replicate("enorm.weight", model.MTPEmbeddingNorm)
	p.replicate("hnorm.weight", model.MTPHiddenNorm)
	if p.has(model.MTPProjection) {
		p.add("eh_proj.weight", p.Dense.rows(p.param(model.MTPProjection)))
	} else {
		p.add("e_proj.weight", p.Dense.rows(p.param(model.MTPEmbeddingProjection)))
		p.add("h_proj.weight", p.Dense.rows(p.param(model.MTPHiddenProjection)))
	}
	if IsHybrid(p.Spec) {
		p.hybridMTP(p.prefix, layer)
	} else {
		p.layer(p.prefix+p.MTPModule+".", layer)
	}
	p.prefix, p.at = "", model.Param{Layer: layer}
	p.replicate(fmt.Sprintf(p.Framework.MTPFinalNorm, n), model.MTPFinalNorm)
}

func (p *placer) layer(prefix string, number int) {
	p.prefix = prefix
	for _, b := range p.Spec.Layer(number).Blocks() {
		p.block(number, b)
	}
	p.hyperConnections()
}

func (p *placer) block(layer int, b model.Block) {
	p.at = model.Param{Layer: layer, Sublayer: b.Sublayer}
	first := len(p.placed)
	kinds[b.Kind].place(p, b)
	moveFusedNorms(p.placed[first:])
}

// moveFusedNorms puts each fused norm just before the weight of its linear layer. So a block places a
// norm where it would be registered as a module of its own, whichever it is.
func moveFusedNorms(placed []shard.Placement) {
	for _, norm := range slices.Clone(placed) {
		linear, fused := strings.CutSuffix(norm.Name, ".layer_norm_weight")
		isWeight := func(p shard.Placement) bool { return p.Name == linear+".weight" }
		if fused && slices.ContainsFunc(placed, isWeight) {
			others := slices.DeleteFunc(slices.Clone(placed), func(p shard.Placement) bool { return p.Name == norm.Name })
			copy(placed, slices.Insert(others, slices.IndexFunc(others, isWeight), norm))
		}
	}
}

// settings returns the layer that is being placed.
func (p *placer) settings() *model.Layer { return p.Spec.Layer(p.at.Layer) }

// suffix ends the names of a block's modules in a layer of two sublayers.
func (p *placer) suffix(b model.Block) string {
	return cond.Text(p.settings().Double, "_"+strconv.Itoa(b.Sublayer))
}
