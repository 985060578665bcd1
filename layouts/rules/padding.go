package rules

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// maxKeptRows bounds the padding that is filled with other than zeros.
const maxKeptRows = 1 << 20

// gap is the padding after one chunk of a tensor, along one axis.
type gap struct {
	tensor      string
	chunk, axis int
	// vocabulary marks rows that a trainer's loss counts, so that they are kept. Any other padding is
	// written as zeros: repeating part of a hidden layer would change the model.
	vocabulary bool
}

// filler returns what a gap holds. It is called for the first expert only; the others' gaps are zeros.
type filler func(gap, tensor.Shape) shard.Expr

// padsVocabulary reports whether the rule pads the rows of one tensor, and knows their number as vocab_size or the like.
func (r *rule) padsVocabulary() bool {
	padded := slices.DeleteFunc(slices.Clone(r.splits), func(s split) bool { return !s.pad.given() })
	return len(padded) == 1 && padded[0].axis == 0 && strings.Contains(strings.ToLower(padded[0].size.param), "vocab") &&
		r.chunks == nil && !r.hasExperts()
}

// role is the gap's key in Model.Padding. With no known family, the tensor's name stands for its role.
func (g gap) role(config *model.Config) model.Role {
	if config != nil {
		if names, err := config.Names(); err == nil {
			for _, role := range []model.Role{model.Embedding, model.Head} {
				if names.Of(&model.Spec{}, model.Param{Role: role}) == g.tensor {
					return role
				}
			}
		}
	}
	return model.Role(g.tensor)
}

// padReader binds the padding of the stored tensors, as parameters of their own.
type padReader map[string]gap

func (p padReader) fill(g gap, shape tensor.Shape) shard.Expr {
	name := fmt.Sprintf("the padding of %s (chunk %d, axis %d)", g.tensor, g.chunk, g.axis)
	p[name] = g
	return shard.Param(name, shape)
}

// takePadding moves the padding out of the model's values. It keeps the vocabulary's, and warns if
// any other is not zero.
func (r *reader) takePadding(m *model.Model, bound padReader, config *model.Config) error {
	var used []string
	for _, name := range slices.Sorted(maps.Keys(bound)) {
		g, value := bound[name], m.Values[name]
		if delete(m.Values, name); g.vocabulary {
			m.Padding[g.role(config)] = value
		} else if !value.DType().IsFloat() {
			continue
		} else if zero, err := padding.AllZero(value); err != nil {
			return err
		} else if !zero {
			used = append(used, g.tensor)
		}
	}
	if used = slices.Compact(used); len(used) > 0 {
		r.warnf("the padding of %s is not zero, so training may have used it, and it is left out (%d such tensors); a larger `size` keeps it", used[0], len(used))
	}
	return nil
}

// padWriter fills the vocabulary's padding as the other training layouts do.
type padWriter struct {
	model  *model.Model
	target layouts.Target
	out    *layouts.Output
	filled map[gap]shard.Expr
}

func (p *padWriter) fill(g gap, shape tensor.Shape) shard.Expr {
	if _, known := p.filled[g]; !known {
		p.filled[g] = p.plan(g, shape)
	}
	return p.filled[g]
}

func (p *padWriter) plan(g gap, shape tensor.Shape) shard.Expr {
	if !g.vocabulary || shape[0] > maxKeptRows {
		return shard.Zeros(shape)
	}
	role, tokens, how := g.role(p.model.Config), p.model.Values[g.tensor], p.target.Dialect.VocabPadding
	own := p.model.Padding[role]
	if p.target.Source != nil { // A model that was flattened to a state dict has lost its own.
		own = cmp.Or(own, p.target.Source.Model.Padding[role])
	}
	if len(shape) != 2 { // a bias has no mean row
		how = ""
	}
	fill, err := padding.Plan(&model.Model{
		Spec:    &model.Spec{Vocab: tokens.Shape()[0]},
		Values:  shard.Values{model.Param{Role: model.Embedding}.String(): tokens},
		Padding: map[model.Role]shard.Value{model.Embedding: own},
	}, tokens.Shape()[0]+shape[0], how)
	if err != nil {
		return shard.Invalid(err)
	}
	p.out.Warnings = append(p.out.Warnings, fill.Warnings...)
	for _, rows := range fill.Values {
		p.out.Extra[padding.Name(role)] = rows
		return shard.Param(padding.Name(role), shape)
	}
	return shard.Zeros(shape)
}
