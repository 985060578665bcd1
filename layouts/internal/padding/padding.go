// Package padding handles the rows that training frameworks add after the vocabulary. Their loss counts
// those rows, so training pushes them out of the way, and replacing them with zeros raises the loss.
package padding

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

var roles = []model.Role{model.Embedding, model.Head}

// Name returns the name of a parameter's padding among a layout's values.
func Name(role model.Role) string { return model.PaddingName(role) }

// Stored returns the embedding or the head with the padding that makes it rows long, for a layout
// to bind when it reads. Take then moves the padding out of the bound values.
func Stored(spec *model.Spec, role model.Role, rows int) shard.Expr {
	tokens := spec.Expr(model.Param{Role: role})
	if rows <= spec.Vocab {
		return shard.Pad(tokens, 0, rows)
	}
	return shard.Concat(0, tokens, shard.Param(Name(role), tensor.Shape{rows - spec.Vocab, spec.Hidden}))
}

// Take removes the padding rows from values, and returns them for Model.Padding.
func Take(values shard.Values) map[model.Role]shard.Value {
	taken := map[model.Role]shard.Value{}
	for _, role := range roles {
		if rows := values[Name(role)]; rows != nil {
			taken[role] = rows
			delete(values, Name(role))
		}
	}
	return taken
}

// Fill is the padding of an output.
type Fill struct {
	// Values holds the rows that are not zeros, for Output.Extra.
	Values   shard.Values
	Warnings []string
	// madeUp marks the rows that are not the source's.
	madeUp map[model.Role]bool
}

// Plan chooses the rows that make the model's embedding and head rows long. The source's own are kept
// as far as they fit, and further rows repeat them. Where it has none, how is "zero" (or empty) or "mean".
func Plan(m *model.Model, rows int, how string) (Fill, error) {
	mean := strings.EqualFold(how, "mean")
	if !mean && how != "" && !strings.EqualFold(how, "zero") {
		return Fill{}, fmt.Errorf("--vocab-padding %s: valid: zero mean", how)
	}
	fill, count := Fill{Values: shard.Values{}, madeUp: map[model.Role]bool{}}, rows-m.Spec.Vocab
	for _, role := range roles {
		tokens, own := m.Values[model.Param{Role: role}.String()], m.Padding[role]
		if tokens == nil || count <= 0 {
			continue
		}
		if own != nil && how != "" {
			if zeros, err := AllZero(own); err != nil {
				return Fill{}, err
			} else if zeros {
				own = nil
			} else {
				fill.Warnings = []string{"--vocab-padding is not used: the source has padding rows of its own, which are kept"}
			}
		}
		if own == nil && mean {
			own, fill.madeUp[role] = newMeanRow(tokens), true
		}
		if own == nil {
			continue
		}
		var err error
		if fill.Values[Name(role)], err = cycle(shard.Cast(own, tokens.DType()), count); err != nil {
			return Fill{}, err
		}
	}
	return fill, nil
}

// Expr returns the embedding or the head with the padding that makes it rows long, for writing.
func (f Fill) Expr(spec *model.Spec, role model.Role, rows int) shard.Expr {
	if f.Values[Name(role)] != nil {
		return Stored(spec, role, rows)
	}
	return shard.Pad(spec.Expr(model.Param{Role: role}), 0, rows)
}

// cycle returns count rows that go through those of a matrix again and again.
func cycle(rows shard.Value, count int) (shard.Value, error) {
	once, period := shard.Param("rows", rows.Shape()), rows.Shape()[0]
	if count == period {
		return rows, nil
	}
	repeated := shard.Concat(0, slices.Repeat([]shard.Expr{once}, arith.CeilDiv(count, period))...)
	return shard.Compose(shard.Slice(repeated, 0, 0, count), shard.Values{"rows": rows})
}

// AllZero recognises rows that were never trained, such as those that moeckpt writes by default.
func AllZero(rows shard.Value) (bool, error) {
	zeros := true
	err := eachBand(rows, func(band []float32) {
		zeros = zeros && !slices.ContainsFunc(band, func(x float32) bool { return x != 0 })
	})
	return zeros, err
}
