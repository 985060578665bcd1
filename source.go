package moeckpt

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/internal/files"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/shard/run"
	"github.com/moeckpt/moeckpt/tensor"
)

// files lists, once each, the files that the checkpoint is read from.
func (c *Checkpoint) files() []tensor.File {
	seen := map[tensor.File]bool{}
	for _, view := range c.Tensors {
		seen[view.File] = true
	}
	for _, asset := range c.Assets {
		seen[asset.File] = true
	}
	return slices.SortedFunc(maps.Keys(seen), func(a, b tensor.File) int { return cmp.Compare(a.Name(), b.Name()) })
}

// sourceDigest changes when a source file does, but not with the path by which it is reached.
func sourceDigest(c *Checkpoint) string {
	var lines []string
	for _, file := range c.files() {
		line := fmt.Sprint(filepath.Base(file.Name()), " ", file.Size())
		if local, ok := file.(*files.File); ok {
			line += fmt.Sprint(" ", local.ModTime().UnixNano())
		}
		lines = append(lines, line)
	}
	slices.Sort(lines)
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", lines)))
}

// checkApart refuses a destination whose writing or replacing would change the source.
func checkApart(source *Checkpoint, dst string) error {
	if contains(realPath(source.Path), realPath(dst)) {
		return fmt.Errorf("%s is, or lies inside, the source %s, which is never changed; choose another destination", dst, source.Path)
	}
	for _, dir := range run.Territory(dst) {
		resolved := realPath(dir)
		if _, err := os.Stat(resolved); err != nil {
			continue
		}
		for _, file := range source.files() {
			if contains(resolved, realPath(file.Name())) {
				return fmt.Errorf("%s holds %s, which is part of the source; choose another destination", dir, file.Name())
			}
		}
	}
	return nil
}

// realPath resolves the links in as much of a path as exists.
func realPath(path string) string {
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if parent := filepath.Dir(path); parent != path {
		return filepath.Join(realPath(parent), filepath.Base(path))
	}
	return path
}

func contains(dir, path string) bool {
	relative, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(relative)
}

// replicaCheck returns a check that all copies of a weight agree, since only one of them is converted.
// Equal zip CRCs settle most pairs unread. The parts of a run share the rest.
func replicaCheck(ctx context.Context, values shard.Values, jobs int) func(run.Part) error {
	return func(part run.Part) error {
		group, groupCtx := errgroup.WithContext(ctx)
		group.SetLimit(cmp.Or(jobs, runtime.GOMAXPROCS(0)))
		unsettled := 0
		for _, name := range slices.Sorted(maps.Keys(values)) {
			for _, replica := range shard.Replicas(values[name]) {
				if replica.ChecksumsAgree() {
					continue
				}
				if unsettled++; unsettled%part.Count == part.Index && groupCtx.Err() == nil {
					group.Go(func() error {
						defer crash.Catch()
						return compareReplica(replica)
					})
				}
			}
		}
		return cmp.Or(group.Wait(), ctx.Err())
	}
}

func compareReplica(r shard.Replica) error {
	difference, err := r.Compare()
	if err == nil && difference.Count > 0 {
		err = fmt.Errorf("replicas disagree: %v differs from %v in %d elements; they should be copies, so use a checkpoint whose ranks were saved together",
			r.Copy, r.Original, difference.Count)
	}
	return err
}
