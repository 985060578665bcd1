package shard

// Rename returns e over other parameters of the same shapes, such as the moments of its weights.
func Rename(e Expr, rename func(name string) string) Expr {
	all := func(parts []Expr) []Expr {
		renamed := make([]Expr, len(parts))
		for i, part := range parts {
			renamed[i] = Rename(part, rename)
		}
		return renamed
	}
	switch n := e.node.(type) {
	case *param:
		if n.literal == nil {
			e.node = &param{name: rename(n.name), shape: n.shape}
		}
	case *slice:
		e.node = &slice{Rename(n.of, rename), n.axis, n.start}
	case *transpose:
		e.node = &transpose{Rename(n.of, rename)}
	case *reshape:
		e.node = &reshape{Rename(n.of, rename), n.shape}
	case *flat:
		e.node = &flat{Rename(n.of, rename)}
	case *concat:
		e.node = &concat{all(n.parts), n.starts, n.axis}
	case *stack:
		e.node = &stack{all(n.parts)}
	case *interleave:
		e.node = &interleave{all(n.parts), n.axis}
	}
	return e
}

// Names lists the parameters that e mentions, with repeats.
func (e Expr) Names() (names []string) {
	e.params(func(p *param) {
		if p.literal == nil {
			names = append(names, p.name)
		}
	})
	return names
}
