package blocks

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// A section is one of the matrices that a recurrent mixer fuses into one parameter.
type section struct {
	name string
	rows shard.Expr
}

// sections cuts a parameter's rows into named runs of these lengths.
func (p *placer) sections(role model.Role, names []string, lengths ...int) (all []section) {
	start := 0
	for i, length := range lengths {
		all, start = append(all, section{names[i], shard.Slice(p.param(role), 0, start, length)}), start+length
	}
	return all
}

// fused places a tensor in which a rank holds its own slice of each section in turn. In torch_dist each
// section is a tensor of its own.
func (p *placer) fused(name string, sections []section) {
	held := make([]shard.Expr, len(sections))
	for i, s := range sections {
		if held[i] = p.Dense.rows(s.rows); p.Dist {
			p.add(name+"."+s.name, held[i])
		}
	}
	if !p.Dist {
		p.add(name, shard.Concat(0, held...))
	}
}
