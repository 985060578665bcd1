package optim

import (
	"fmt"

	"github.com/moeckpt/moeckpt/formats/pickle"
)

// linksOf takes a chain apart. It is a list in torch and a numbered dict in torch_dist, but a lone link is bare.
func linksOf(chain any) (links []any) {
	if all, isList := pickle.AsSlice(chain); isList {
		return all
	}
	byNumber := numbered(chain)
	if len(byNumber) == 0 {
		return []any{chain}
	}
	for n := range len(byNumber) {
		links = append(links, byNumber[n])
	}
	return links
}

// chainOf is the inverse of linksOf.
func chainOf(links []any, dist bool) any {
	switch {
	case len(links) == 1:
		return links[0]
	case !dist:
		return list(links...)
	}
	chain := &pickle.Dict{}
	for n, link := range links {
		chain.Add(n, link)
	}
	return chain
}

// countLinks refuses a chain that is not one of dense parameters and then experts.
func countLinks(where string, chain any) (int, error) {
	if n := len(linksOf(chain)); n == 1 || n == 2 {
		return n, nil
	}
	return 0, fmt.Errorf("%s: the optimizer is a chain of %d, and moeckpt reads chains of 1 or 2", where, len(linksOf(chain)))
}

// adamOf returns Adam's own state dict. A link wraps it unless the run is plain and in float32.
func adamOf(link any) any {
	if inner := get(link, "optimizer"); inner != nil {
		return inner
	}
	return link
}
