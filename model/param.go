package model

import (
	"fmt"
	"iter"
	"slices"
	"strconv"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Role says what a parameter does. Matrices are unfused, unsharded and [out, in].
type Role string

// The roles outside the layers.
const (
	Embedding Role = "embedding"
	FinalNorm Role = "final norm"
	Head      Role = "head" // absent when Tied
)

// The roles that a multi-token-prediction layer has besides those of its blocks.
const (
	MTPEmbeddingNorm Role = "mtp embedding norm"
	MTPHiddenNorm    Role = "mtp hidden norm"
	MTPProjection    Role = "mtp projection"
	MTPFinalNorm     Role = "mtp final norm"
)

var outerParams = append([]paramDef{
	{Embedding, ClassMatrix, inModel, "model.embed_tokens.weight", func(s sizes) tensor.Shape { return shape(s.spec.Vocab, s.hidden) }},
	{FinalNorm, ClassNorm, inModel, "model.norm.weight", hiddenVector},
	{Head, ClassMatrix, inModel, "lm_head.weight", func(s sizes) tensor.Shape { return shapeIf(!s.spec.Tied, s.spec.Vocab, s.hidden) }},
}, Collapse().params(inModel, "hc_head_", collapseSizes)...)

var predictionParams = append([]paramDef{
	{MTPEmbeddingNorm, ClassNorm, inLayer, "enorm.weight", hiddenVector},
	{MTPHiddenNorm, ClassNorm, inLayer, "hnorm.weight", hiddenVector},
	{MTPProjection, ClassMatrix, inLayer, "eh_proj.weight", func(s sizes) tensor.Shape { return shapeIf(!s.isHyper(), s.hidden, 2*s.hidden) }},
	{MTPFinalNorm, ClassNorm, inLayer, "shared_head.norm.weight", func(s sizes) tensor.Shape { return shapeIf(!s.SharesFinalNorm, s.hidden) }},
}, hyperPredictionParams...)

// roleRow is a row of one of the tables. block is nil outside the blocks.
type roleRow struct {
	*paramDef
	block *blockDef
}

// rowsOf finds the rows that declare each role, and allRoles lists the roles, the experts' last.
var rowsOf, allRoles = func() (map[Role][]roleRow, []Role) {
	rows := map[Role][]roleRow{}
	var roles, ofExperts []Role
	add := func(table []paramDef, block *blockDef) {
		for i, row := range table {
			if rows[row.role] == nil && row.module.ofExpert {
				ofExperts = append(ofExperts, row.role)
			} else if rows[row.role] == nil {
				roles = append(roles, row.role)
			}
			rows[row.role] = append(rows[row.role], roleRow{&table[i], block})
		}
	}
	add(outerParams, nil)
	for _, def := range blockDefs {
		add(def.params, def)
	}
	add(predictionParams, nil)
	return rows, append(roles, ofExperts...)
}()

// Roles returns every role.
func Roles() []Role { return slices.Clone(allRoles) }

// first returns the role's first row, or an empty one for a role that no table has.
func (r Role) first() *paramDef {
	if rows := rowsOf[r]; rows != nil {
		return rows[0].paramDef
	}
	return &paramDef{}
}

// Class returns what sort of tensor has this role.
func (r Role) Class() Class { return r.first().class }

// OfExpert reports whether each routed expert has a parameter in this role.
func (r Role) OfExpert() bool { return r.first().module.ofExpert }

// State tells apart the tensors that one parameter may have. The zero value is the weight itself.
type State string

// A quantised parameter has these two states in place of its weight.
const (
	Codes  State = "codes"
	Scales State = "scales"
)

// Param identifies a logical parameter. Fields that do not apply to its role are zero.
type Param struct {
	Role                    Role
	Layer, Sublayer, Expert int
	State                   State
}

// String returns the parameter's name in a Model's Values, such as "layer 3 expert 5 gate".
func (p Param) String() string {
	name := make([]byte, 0, 48)
	module := p.Role.first().module
	if !module.outer {
		name = append(strconv.AppendInt(append(name, "layer "...), int64(p.Layer), 10), ' ')
	} else {
		name = append(name, "model "...)
	}
	if p.Sublayer > 0 {
		name = append(strconv.AppendInt(append(name, "sublayer "...), int64(p.Sublayer), 10), ' ')
	}
	if module.ofExpert {
		name = append(strconv.AppendInt(append(name, "expert "...), int64(p.Expert), 10), ' ')
	}
	name = append(name, p.Role...)
	if p.State != "" {
		name = append(append(name, ' '), p.State...)
	}
	return string(name)
}

// Params yields the weight of every parameter, layer by layer.
func (s *Spec) Params() iter.Seq[Param] {
	return func(yield func(Param) bool) {
		more := s.yieldOwn(Param{}, outerParams, yield)
		for i := 0; more && i < len(s.Layers)+len(s.MTP); i++ {
			blocks := s.Layer(i).Blocks()
			for _, b := range blocks {
				more = more && s.yieldOwn(Param{Layer: i, Sublayer: b.Sublayer}, b.Kind.def().params, yield)
			}
			more = more && (i < len(s.Layers) || s.yieldOwn(Param{Layer: i}, predictionParams, yield))
			for _, b := range blocks {
				more = more && s.yieldExperts(Param{Layer: i}, b.Kind.def().params, yield)
			}
		}
	}
}

// Has reports whether the architecture has the parameter.
func (s *Spec) Has(p Param) bool { return s.Shape(p) != nil }

// Expr returns the parameter's weight as a placement expression.
func (s *Spec) Expr(p Param) shard.Expr {
	shape := s.Shape(p)
	if shape == nil {
		return shard.Invalid(fmt.Errorf("the architecture has no %v", p))
	}
	return shard.Param(p.String(), shape)
}

// Shape returns the shape of the parameter's weight, or nil if the architecture has none.
func (s *Spec) Shape(p Param) tensor.Shape {
	_, shape := s.find(p)
	return shape
}

// find returns the row that declares a parameter of the architecture, and its shape.
func (s *Spec) find(p Param) (*paramDef, tensor.Shape) {
	at := s.sizesAt(p.Layer)
	for _, row := range rowsOf[p.Role] {
		switch {
		case row.module.outer:
		case at.Layer == nil || p.Sublayer >= at.Sublayers(),
			row.block == nil && p.Layer < len(s.Layers),
			row.block != nil && !row.block.in(at.Layer),
			row.module.ofExpert && (p.Expert < 0 || p.Expert >= at.MoE.Experts):
			continue
		}
		if shape := row.shape(at); shape != nil {
			return row.paramDef, shape
		}
	}
	return nil, nil
}
