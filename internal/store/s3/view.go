package s3

import (
	"cmp"
	"strings"

	"github.com/moeckpt/moeckpt/internal/store"
)

// A view shows an output as one directory while it is verified, though its large files lie at their
// final keys and the others in the staging.
type view struct {
	tree  store.Tree
	paths map[string]string // by name
}

func (v *view) add(name string, size int64, path string) {
	v.tree.Add(name, size)
	v.paths[name] = path
}

// withView calls use while this process sees a view at dir. Parts that run in one process each have their own.
func (s *Store) withView(dir string, v *view, use func(dir string) error) error {
	s.views.Store(v, dir)
	defer s.views.Delete(v)
	return use(dir)
}

// viewOf returns the view in which a path lies, if any, and its name there.
func (s *Store) viewOf(path string) (*view, string) {
	const dataDir = "/" + store.InsideStaging + "/" + store.DataDir
	dst, name, inside := strings.Cut(store.Clean(path)+"/", dataDir+"/")
	for v, dir := range s.views.Range {
		if inside && dir == dst+dataDir {
			return v.(*view), cmp.Or(strings.TrimSuffix(name, "/"), ".")
		}
	}
	return nil, ""
}

// objectPath returns the path of the object that a path stands for.
func (s *Store) objectPath(path string) string {
	if v, name := s.viewOf(path); v != nil && v.paths[name] != "" {
		return v.paths[name]
	}
	return store.Clean(path)
}
