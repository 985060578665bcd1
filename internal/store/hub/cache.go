package hub

import (
	"io/fs"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/hfenv"
	"github.com/moeckpt/moeckpt/internal/store"
)

// cached returns the path of the file in huggingface_hub's cache, or "". Blobs are named for their
// contents, so one that came with another commit serves too. A cache without links has only snapshots.
func (f *file) cached() string {
	root := hfenv.RepositoryDir(f.repository)
	for _, path := range []string{store.Join(root, "blobs", f.id), store.Join(root, "snapshots", f.commit, f.name)} {
		if info, err := store.Stat(path); err == nil && info.Mode().IsRegular() && info.Size() == f.size {
			return path
		}
	}
	return ""
}

// cachedSnapshot returns where the cache holds a location, by the commit that it last saw the revision at.
func cachedSnapshot(path string, at location) (string, error) {
	root, commit := hfenv.RepositoryDir(at.repository), hfenv.CachedCommit(at.repository, at.revision)
	if cached := store.Join(root, "snapshots", commit, at.name); commitPattern.MatchString(commit) && store.Exists(cached) {
		return cached, nil
	}
	return "", errkind.Errorf(fs.ErrNotExist, "%s is not in the cache %s, and HF_HUB_OFFLINE is set; unset it to read from the Hub", path, hfenv.CacheDir())
}
