package lora

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// stack is an adapter on stacked experts. Its A is [E·r, in], an expert after another, but its B is
// [out, r·E], with the experts' columns interleaved. Some versions of peft swap in and out.
type stack struct {
	*peftModule
	parameter string
	target    shard.Expr // [E, out, in]
}

// stackOf finds the parameter, which the names omit: peft wraps the module once for each, in the module's order.
func (p *peft) stackOf(m *peftModule, index *moduleIndex) (stack, error) {
	module := strings.ReplaceAll(m.name, ".base_layer", "")
	var targeted []stack
	for _, leaf := range []string{"down_proj", "up_proj", "gate_up_proj"} { // the outermost first
		if name := module + "." + leaf; p.targets(name) {
			target, err := index.stacked(name)
			if err != nil {
				return stack{}, err
			}
			targeted = append(targeted, stack{m, name, target})
		}
	}
	if depth := strings.Count(m.name, ".base_layer"); depth < len(targeted) && m.magnitude == nil {
		return targeted[depth], nil
	}
	return stack{}, NoModule(m.name)
}

// fits reports whether the factors suit the target as they are, and with in and out swapped.
func (s stack) fits() (straight, swapped bool) {
	want, rows, cols := s.target.Shape(), s.b.Shape()[0], s.a.Shape()[1]
	whole := s.a.Shape()[0]%want[0] == 0
	return whole && want[1] == rows && want[2] == cols, whole && want[1] == cols && want[2] == rows
}

// stackChanges tells the orientation from a matrix that is not square or, failing that, from peft's version.
func (p *peft) stackChanges(stacks []stack, form model.ExpertForm) (changes []Change, err error) {
	swap := p.swapsStacks(form == model.Interleaved)
	if i := slices.IndexFunc(stacks, func(s stack) bool { straight, swapped := s.fits(); return straight != swapped }); i >= 0 {
		// The shapes decide only if the version cannot. Otherwise an adapter for a model with in and out swapped would pass.
		if form == model.Transposed || p.version == [3]int{} {
			_, swap = stacks[i].fits()
		}
	} else if len(stacks) > 0 && form == model.Transposed {
		return nil, errors.New("the stacked experts are square, and this family has been held both as [E, in, out] and as [E, out, in], so nothing shows which way the adapter lies")
	}
	for _, s := range stacks {
		if straight, swapped := s.fits(); swap && !swapped || !swap && !straight {
			return nil, fmt.Errorf("%s has factors of shapes %v and %v, which do not fit experts of %v: %w", s.name, s.a.Shape(), s.b.Shape(), s.target.Shape(), errOtherModel)
		}
		c := Change{Module: s.parameter, Target: s.target, Rank: s.a.Shape()[0] / s.target.Shape()[0], RoundsDelta: true}
		if c.Scale, err = p.scale(s.parameter, c.Rank); err != nil {
			return nil, err
		}
		c.Factors = s.factors(c.Rank, swap)
		changes = append(changes, c)
	}
	return changes, nil
}

// batchBytes bounds the experts' B that are read together. To read one's columns costs as much as to read all.
const batchBytes = 8 << 20

func (s stack) factors(rank int, swap bool) func(expert int) (b, a Factor) {
	experts, a, rows := s.target.Shape()[0], viewOf(s.a), s.b.Shape()[0]
	size := max(1, batchBytes/(rows*rank*tensor.F32.Size()))
	var batches []shard.Value
	for first := 0; first < experts; first += size {
		batches = append(batches, &expertColumns{s.b, first, min(size, experts-first), experts, swap})
	}
	ofA := make([]shard.Value, experts)
	for expert := range ofA {
		view := a.Slice(tensor.Whole(a.Shape).With(0, expert*rank, rank))
		if swap {
			view = transposed(view)
		}
		ofA[expert] = shard.StoredView(view)
	}
	return func(expert int) (_, _ Factor) {
		b, a := Factor{batches[expert/size], expert % size}, Factor{Batch: ofA[expert]}
		if swap {
			return a, b
		}
		return b, a
	}
}
