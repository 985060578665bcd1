package optim

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

var linkPrefix = regexp.MustCompile(`^chained_\d+\.`)

// readNamed reads the forms of torch_dist that keep the weights' keys.
func (r *reader) readNamed() error {
	where := r.Dir.Path(dcp.MetadataName)
	for _, link := range linksOf(get(r.Saved.Common, "optimizer")) {
		if err := r.addLink(where, link); err != nil {
			return err
		}
	}
	tensors, err := r.readTensors(func(key string) string {
		return strings.Replace(linkPrefix.ReplaceAllString(key, ""), namedPrefix+plainMaster+".", namedPrefix+stateKey(model.Master)+".", 1)
	})
	if err != nil {
		return err
	}
	parameters, err := r.parameters(r.Global())
	if err != nil {
		return err
	}
	for _, p := range parameters {
		for _, state := range model.OptimizerStates() {
			t, stored := tensors.take(namedPrefix + stateKey(state) + "." + p.Name)
			if !stored {
				continue // values names the parameter
			}
			e := p.Expr
			if r.run.form == flattened {
				e = inBlocks(e, t.shape)
			}
			if err := r.bind(where, p.Name, state, e, t.shape, t.chunks); err != nil {
				return err
			}
		}
	}
	return tensors.checkNoneLeft(where)
}

// maxBlocks is far more than any tensor has layers, experts and ranks.
const maxBlocks = 1 << 21

// inBlocks returns e in a flattened shape: the number of blocks along each axis, and then the elements of a block.
func inBlocks(e shard.Expr, shape tensor.Shape) shard.Expr {
	axes := len(e.Shape())
	if len(shape) != axes+1 || shape.Elements() != e.Shape().Elements() || shape[:axes].Elements() > maxBlocks {
		return shard.Invalid(fmt.Errorf("shape %v does not list blocks of shape %v", shape, e.Shape()))
	}
	var cut func(e shard.Expr, axis int) shard.Expr
	cut = func(e shard.Expr, axis int) shard.Expr {
		if axis == axes {
			return shard.Flatten(e)
		}
		blocks := make([]shard.Expr, shape[axis])
		for i := range blocks {
			blocks[i] = cut(shard.Split(e, axis, i, len(blocks)), axis+1)
		}
		return shard.Stack(blocks...)
	}
	return cut(e, 0)
}
