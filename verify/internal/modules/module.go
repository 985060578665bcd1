// Package modules runs the modules that a rule file declares, for checkpoints of no known family.
package modules

import (
	"fmt"
	"iter"
	"math/rand/v2"

	"github.com/moeckpt/moeckpt/shard"
)

// Module is a few tensors that compute something together. The types of verify.Module document each kind.
type Module interface {
	// name is that of the first of its modules in the unsharded model.
	name() string
	// forward runs the module rank by rank.
	forward(in input) (output, error)
	// unsharded returns the same computation on whole tensors, and inputs that try all of them.
	unsharded(values shard.Values, tokens int, random *rand.Rand) (function, iter.Seq[input], error)
}

// input is tokens, as ids and positions for an embedding or as values for a linear layer.
type input struct {
	ids, positions []int
	values         tokenRows
}

// output is a module's result and, in a LinearPair, that of its first layer.
type output struct{ result, inner tokenRows }

type function func(input) (output, error)

// misfitError says that tensors cannot form their module. That is a finding, unlike a failed read.
type misfitError struct{ error }

func misfitf(format string, args ...any) error { return misfitError{fmt.Errorf(format, args...)} }
